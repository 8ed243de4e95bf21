"""The review page: new images for a dermatologist, the riskiest first."""

import hashlib
import math
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import NamedTuple

from melaflow.errors import Refusal
from melaflow.evaluation.drift import DriftResult
from melaflow.model.network import FINAL
from melaflow.model.scoring import Model, PredictionBatch
from melaflow.report import decisions, photographs
from melaflow.report.answer import format_command
from melaflow.report.drift import describe_drift
from melaflow.report.overlays import trace_outline
from melaflow.report.page import render_template
from melaflow.sources.files import File
from melaflow.sources.subjects import Subject

SYNTHETIC_WARNING = "This model was trained on synthetic images. It says nothing about real skin."
MAX_IMAGE_COUNT = 2000
_QUALITY = 90  # Lower ones smooth away fine structures, such as a pigment network.
_MAX_SIDE = 1280
_SIDE_BUDGET = 500 * 800**2
"""The limit on the image count times the squared side, which bounds the page's size."""


class Preview(NamedTuple):
    uri: str
    width: int
    height: int


@dataclass(frozen=True)
class Photograph:
    name: str
    subject: Subject
    preview: Preview
    probability: float
    is_flagged: bool
    is_unfamiliar: bool
    outline: str | None
    """An SVG path in the model's pixels. None for a model without a U-Net."""
    heat_map: str | None
    row_prefix: str


class Lesion:
    """The photographs that share one decision, the riskiest first."""

    def __init__(self, index: int, images: list[Photograph]) -> None:
        self.index, self.photographs = index, images
        self.subject, self.probability = images[0].subject, images[0].probability
        self.is_flagged = images[0].is_flagged
        self.is_unfamiliar = any(image.is_unfamiliar for image in images)
        # The browser stores the decision under this key, which doesn't depend on the model.
        content = "".join(sorted(image.row_prefix + image.preview.uri for image in images))
        self.key = hashlib.sha256(content.encode()).hexdigest()[:24]


class ReviewPage:
    """Collects the batches of `files`, which `subjects` describes in the same order."""

    def __init__(self, model: Model, files: list[File], subjects: list[Subject]) -> None:
        if len(files) > MAX_IMAGE_COUNT:
            raise Refusal(
                f"A review page holds up to {MAX_IMAGE_COUNT:,} images, and these are "
                f"{len(files):,}. Review them in parts, or write a CSV with --out scores.csv."
            )
        self._model, self._files, self._subjects = model, files, subjects
        self._paths = decisions.list_relative_paths(files)
        self._side = min(_MAX_SIDE, math.isqrt(_SIDE_BUDGET // len(files)))
        self._photographs: dict[str, Photograph] = {}
        self._errors: dict[str, tuple[str, str]] = {}

    def render_preview(self, content: bytes) -> Preview:
        """Encoded again, so that the page holds none of the file's metadata."""
        image = photographs.decode_photograph(content, self._side)
        return Preview(photographs.encode_image(image, _QUALITY), *image.size)

    def add_batch(self, batch: PredictionBatch) -> None:
        """A file that two sources both contain is listed once."""
        for row, error in batch.table["error"].dropna().items():
            self._errors[self._files[row].location] = self._paths[row], error
        heat_maps = self._model.compute_heat_maps(batch.pixels)
        for index, score in enumerate(batch.scored.itertuples()):
            path, subject = self._paths[score.Index], self._subjects[score.Index]
            self._photographs[self._files[score.Index].location] = Photograph(
                name=path,
                subject=subject,
                preview=batch.previews[index],
                probability=score.probability,
                is_flagged=bool(score.flagged),
                is_unfamiliar=bool(score.unfamiliar),
                outline=None if batch.masks is None else trace_outline(batch.masks[index]),
                heat_map=photographs.encode_heat_map(heat_maps[index]),
                row_prefix=decisions.format_row_prefix(path, subject),
            )

    def render(
        self, drift: DriftResult, store: str, data_options: list[str], grouping_problem: str
    ) -> str:
        images = sorted(self._photographs.values(), key=lambda image: -image.probability)
        by_lesion = _group_by(images, lambda image: image.subject.lesion_key)
        lesions = [Lesion(index, each) for index, each in enumerate(by_lesion)]
        # Unique, or a command could read another day's table for files of the same names.
        table_name = f"decisions-{datetime.now(UTC):%Y%m%d-%H%M%S}.csv"
        adapt = ("adapt", "--model", str(self._model.run_name))
        return render_template(
            "review.html",
            model=self._model,
            threshold=self._model.thresholds[FINAL],
            lesions=lesions,
            image_count=len(images),
            has_outlines=any(image.outline is not None for image in images),
            unfamiliar=[lesion for lesion in lesions if lesion.is_unfamiliar],
            groups=_group_by(
                (lesion for lesion in lesions if not lesion.is_unfamiliar),
                lambda lesion: lesion.subject.group_key,
            ),
            errors=list(self._errors.values()),
            drift=drift,
            drift_text=describe_drift(drift),
            warnings=[SYNTHETIC_WARNING] * self._model.description.synthetic
            + [grouping_problem] * bool(grouping_problem),
            decisions=decisions,
            table_name=table_name,
            adapt_command=format_command(store, *adapt, *data_options, "--data", table_name),
        )


def _group_by[Item](items: Iterable[Item], get_key: Callable[[Item], Hashable]) -> list[list[Item]]:
    """The groups in the order of their first items."""
    groups: dict[Hashable, list[Item]] = {}
    for item in items:
        groups.setdefault(get_key(item), []).append(item)
    return list(groups.values())
