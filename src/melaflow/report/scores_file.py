"""What `melaflow predict` writes: rows of CSV as they are scored, and optional overlays."""

import re
from pathlib import Path
from typing import TextIO

import numpy as np

from melaflow import events
from melaflow.model.scoring import Model, PredictionBatch
from melaflow.report.overlay_files import save_overlay
from melaflow.report.overlays import draw_heat_map, draw_outline
from melaflow.report.spreadsheet import format_csv


def write_score_rows(batch: PredictionBatch, file: TextIO) -> None:
    """The first batch of a stream is preceded by the header."""
    header, rows = format_csv(batch.table).split("\n", 1)
    file.write(f"{header}\n{rows}" if 0 in batch.table.index else rows)


class OverlayWriter:
    """Writes a PNG for each scored image: itself, with its outline, and with its heat map."""

    def __init__(self, model: Model, directory: Path) -> None:
        self._model, self._directory = model, directory
        self._renamed_count = 0

    def add_batch(self, batch: PredictionBatch) -> None:
        self._directory.mkdir(parents=True, exist_ok=True)
        heat = self._model.compute_heat_maps(batch.pixels)
        for index, (row, image_id) in enumerate(batch.scored["image_id"].items()):
            pixels = batch.pixels[index]
            outlined = [] if batch.masks is None else [draw_outline(pixels, batch.masks[index])]
            overlay = np.hstack([pixels, *outlined, draw_heat_map(pixels, heat[index])])
            # Numbered by their row in the scores, since two directories may hold the same id.
            name = re.sub(r"[^\w.-]", "_", image_id)[:50]
            stem = f"{row + 1:06}-{name}"
            self._renamed_count += save_overlay(overlay, pixels, self._directory, stem).stem != stem

    def report_renamed_files(self) -> None:
        if self._renamed_count:
            events.emit_note(
                f"Other files in {self._directory} have the names of {self._renamed_count:,} of "
                "these overlays, which are therefore named ROW-ID.N.png, with N from 2."
            )
