"""`melaflow predict`: scores image files with a published model."""

from collections import Counter
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TextIO

import numpy as np
import pandas as pd

from melaflow import events
from melaflow.errors import Refusal
from melaflow.evaluation import drift
from melaflow.model.scoring import Model, PredictionBatch
from melaflow.registry import runs
from melaflow.report import review
from melaflow.report.answer import format_command, list_data_options
from melaflow.report.drift import describe_drift
from melaflow.report.formatting import format_count
from melaflow.report.scores_file import OverlayWriter, write_score_rows
from melaflow.settings import DataSettings
from melaflow.sources.stream import ImageFiles, list_image_files, read_pixels
from melaflow.sources.subjects import Subject, list_separate_subjects, read_subjects
from melaflow.store import open_store
from melaflow.store.protected_paths import refuse_protected_path
from melaflow.workflows.loading import load_run_model

_MAX_LISTED_FILES = 3


def predict_images(
    settings: DataSettings,
    store: str,
    run_name: str | None,
    output: AbstractContextManager[TextIO],
    *,
    overlays: Path | None = None,
    as_page: bool = False,
) -> None:
    """Score `settings.data`. `output` gets CSV or a review page, once the model has loaded."""
    if overlays is not None:
        refuse_protected_path(overlays, "--overlays")
        for source in settings.data:
            if overlays.resolve().is_relative_to(Path(source).resolve()):
                raise Refusal(f"--overlays lies in {source}, so the overlays would be scored too.")
    run = runs.resolve_run(open_store(store), run_name)
    model = load_run_model(run)
    if model.description.synthetic:
        events.emit_note(review.SYNTHETIC_WARNING)
    files = list_image_files(settings.data)
    try:
        subjects, grouping_problem = read_subjects(files, settings), ""
    except Refusal as refusal:  # The scores don't depend on the ids.
        subjects = list_separate_subjects(files)
        grouping_problem = f"The images are not grouped by patient or lesion. {refusal}"
        events.emit_note(grouping_problem)
    page = review.ReviewPage(model, files.images, subjects) if as_page else None
    overlay_writer = OverlayWriter(model, overlays) if overlays else None
    sample, counts = _DriftSample(model, subjects), Counter[str]()
    data_options = _list_data_options(settings, files)

    locations = [file.location for file in files.images]
    images = read_pixels(locations, model.image_size, page.render_preview if page else None)
    with output as file:
        for batch in model.predict_batches(images, with_masks=bool(page or overlay_writer)):
            if page:
                page.add_batch(batch)
            else:
                write_score_rows(batch, file)
            if overlay_writer:
                overlay_writer.add_batch(batch)
            sample.add_batch(batch)
            counts.update(batch.table[["flagged", "unfamiliar"]].sum().to_dict())
            counts.update(scored=len(batch.pixels))
        result = sample.detect_drift()
        if page:
            file.write(page.render(result, store, data_options, grouping_problem))
    if overlay_writer:
        overlay_writer.report_renamed_files()
    events.emit_note(
        f"Scored {format_count(counts['scored'], 'image')}: {counts['flagged']:,} flagged for "
        f"melanoma, {counts['unfamiliar']:,} unlike the training data. "
        f"{len(locations) - counts['scored']:,} unreadable."
    )
    if not counts["scored"]:
        where = "page" if page else "error column"
        raise Refusal(f"No image could be scored. The {where} gives each file's cause.")
    events.emit_note(describe_drift(result))
    if result.status == "drift":
        command = format_command(store, "adapt", "--model", run.name, *data_options)
        events.emit_note(f"Label these images, then fit the model to them: {command}")


class _DriftSample:
    """The embeddings of evenly spaced images, in bounded memory."""

    def __init__(self, model: Model, subjects: list[Subject]) -> None:
        self._model = model
        self._step = drift.get_sampling_step(len(subjects))
        self._groups = pd.factorize(pd.Series([subject.group_key for subject in subjects]))[0]
        self._embeddings: list[np.ndarray] = []
        self._rows: list[int] = []

    def add_batch(self, batch: PredictionBatch) -> None:
        rows = batch.scored.index.to_numpy()
        indexes = np.flatnonzero(rows % self._step == 0)
        self._embeddings.append(self._model.compute_drift_embeddings(batch.pixels, indexes))
        self._rows += rows[indexes].tolist()

    def detect_drift(self) -> drift.DriftResult:
        embeddings, groups = np.concatenate(self._embeddings), self._groups[self._rows]
        return drift.compare_with_reference(self._model.drift_reference, embeddings, groups)


def _list_data_options(settings: DataSettings, files: ImageFiles) -> list[str]:
    """The options that read these images. The files of a shell pattern become directories."""
    single = {file.source for file in files.images if len(file.parts) == 1}
    sources = [
        (source.rpartition("/")[0] or ".")
        if index in single and len(single) > _MAX_LISTED_FILES
        else source
        for index, source in enumerate(settings.data)
    ]
    return list_data_options(settings.model_dump() | {"data": dict.fromkeys(sources)})
