"""The evaluate step's output directory, from which the report and the KFP UI are rendered."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import pandas as pd

from melaflow.evaluation.records import Gallery, Metrics
from melaflow.model.predictions import join_final

GALLERY_FILE = "gallery.json"
_HISTORY_FILE = "history.json"


@dataclass(frozen=True)
class Evaluation:
    """`predictions` has a block of rows for each model, in the order of `cases`."""

    metrics: Metrics
    predictions: pd.DataFrame
    cases: pd.DataFrame
    gallery: Gallery
    history: dict[str, Any] = field(default_factory=dict)
    """The training history, whose keys each method chooses."""

    @classmethod
    def open(cls, directory: Path) -> Self:
        file = directory / "metrics.json"
        return cls(
            Metrics.from_bytes(file.read_bytes(), str(file)),
            pd.read_parquet(directory / "predictions.parquet"),
            pd.read_parquet(directory / "cases.parquet"),
            Gallery.model_validate_json((directory / GALLERY_FILE).read_bytes()),
            json.loads((directory / _HISTORY_FILE).read_bytes()),
        )

    def save(self, directory: Path) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        (directory / "metrics.json").write_bytes(self.metrics.to_bytes())
        self.predictions.to_parquet(directory / "predictions.parquet", index=False)
        self.cases.to_parquet(directory / "cases.parquet", index=False)
        (directory / GALLERY_FILE).write_bytes(self.gallery.to_bytes())
        (directory / _HISTORY_FILE).write_text(json.dumps(self.history))

    def get_scored_cases(self) -> pd.DataFrame:
        """`cases` with the final model's probability and flag."""
        return join_final(self.cases, self.predictions)

    def get_predictions(self, model: str) -> pd.DataFrame:
        return self.predictions[self.predictions["model"] == model].reset_index(drop=True)
