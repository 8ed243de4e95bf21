"""The champion's predictions on a challenger's test images."""

from collections.abc import Iterator
from functools import partial
from itertools import batched

import numpy as np
import pandas as pd

import melaflow
from melaflow import events
from melaflow.dataset.folds import OUT_OF_FOLD_FILE
from melaflow.dataset.partition import Partition
from melaflow.errors import Refusal
from melaflow.registry.gate import ChampionBaseline
from melaflow.registry.keys import read_provenance
from melaflow.registry.runs import Run, fetch_model, open_champion, read_pointer
from melaflow.sources.stream import read_pixels
from melaflow.store import Store

_BATCH_SIZE = 128


def load_baseline(store: Store, test: Partition) -> ChampionBaseline | None:
    pointer, _ = read_pointer(store)
    run = open_champion(store)
    if pointer is None or run is None:
        return None
    # The check step has refused a missing key. "shared" also excludes ambiguous patient ids.
    provenance = read_provenance(run, require_key=False)
    out_of_fold = pd.DataFrame({"content_hash": [], "probability": []})
    if OUT_OF_FOLD_FILE in run.manifest.files:
        out_of_fold = run.read_table(OUT_OF_FOLD_FILE)

    def has_seen(cases: pd.DataFrame) -> np.ndarray:
        """An image with an out-of-fold prediction is compared by that."""
        is_scored = cases["content_hash"].isin(out_of_fold["content_hash"]).to_numpy()
        return provenance.find_overlap(cases, "shared") & ~is_scored

    score = partial(_get_probabilities, run, out_of_fold, test)
    return ChampionBaseline(run.name, pointer.held, has_seen, score)


def _get_probabilities(
    run: Run, out_of_fold: pd.DataFrame, test: Partition, cases: pd.DataFrame
) -> np.ndarray:
    """Reuse the run's stored predictions by content hash, since ids can change. Score the rest."""
    tested = (
        run.read_table("predictions.parquet")
        .query("model == 'final'")
        .merge(run.read_table("split.parquet")[["image_id", "content_hash"]], on="image_id")
    )
    stored = pd.concat([tested, out_of_fold]).groupby("content_hash")["probability"].first()
    probabilities = stored.reindex(cases["content_hash"]).to_numpy(float, copy=True)
    is_new = np.isnan(probabilities)
    if is_new.any():
        probabilities[is_new] = _score_images(run, test, cases[is_new])
    return probabilities


def _score_images(run: Run, test: Partition, cases: pd.DataFrame) -> np.ndarray:
    model = melaflow.load(fetch_model(run))
    rows = pd.Index(test.table["image_id"]).get_indexer(pd.Index(cases["image_id"]))
    images: Iterator[np.ndarray] = (test.pixels[row] for row in rows)
    if model.image_size != test.pixels.shape[1] or (rows < 0).any():
        images = _decode_originals(cases, model.image_size)
    probabilities = []
    with events.track_progress(f"Scoring new images with {run.name}", len(cases)) as advance:
        for batch in batched(images, _BATCH_SIZE):
            scores = model.score(np.stack(batch), final_only=True)
            probabilities.append(scores.probabilities["final"])
            advance(len(batch))
    return np.concatenate(probabilities)


def _decode_originals(cases: pd.DataFrame, size: int) -> Iterator[np.ndarray]:
    """Decode the files at `size`: resizing the challenger's pixels would bias the comparison."""
    for image in read_pixels(list(cases["location"]), size):
        if image.pixels is None:
            raise Refusal(
                f"The champion needs {image.path} at image_size={size}, but it can't be read: "
                f"{image.error}. Restore it, then run again."
            )
        yield image.pixels
