"""Selects the cases that the report shows, and encodes their images."""

import hashlib
from contextlib import suppress
from typing import TYPE_CHECKING

import cv2
import numpy as np
import pandas as pd
from PIL import Image

from melaflow.dataset.partition import Partition
from melaflow.errors import Refusal
from melaflow.evaluation.records import Gallery, GalleryCase
from melaflow.report import overlays, photographs
from melaflow.sources.files import FileReader

if TYPE_CHECKING:
    from melaflow.model.scoring import Model

_IMAGE_SIZE = 224
_MAX_CASES = 6
_BATCH_SIZE = 64
# The photographs of errors share a budget, which keeps a report under 5 MB.
_BUDGET_BYTES = 2_500_000
_PHOTOGRAPH_SIDES = (768, 600, 448, 320, 224)


def render_gallery(model: "Model", partition: Partition, cases: pd.DataFrame) -> Gallery:
    """`cases` is indexed by row of `partition`, and has the final probability and flag."""
    errors = cases[cases["flagged"] != cases["label"].astype(bool)].sort_values("probability")
    misses = errors[~errors["flagged"]]
    false_alarms = errors[errors["flagged"]][::-1].drop_duplicates("group").head(_MAX_CASES)
    rendered = _render_errors(model, partition, pd.concat([misses, false_alarms]))
    return Gallery(
        misses=rendered[: len(misses)],
        false_alarms=rendered[len(misses) :],
        masks=_render_masks(model, partition, cases),
    )


def _render_errors(model: "Model", partition: Partition, cases: pd.DataFrame) -> list[GalleryCase]:
    heat_maps: list[str | None] = []
    for start in range(0, len(cases), _BATCH_SIZE):
        pixels = partition.pixels[cases.index[start : start + _BATCH_SIZE]]
        heat_maps += map(photographs.encode_heat_map, model.compute_heat_maps(pixels))
    rendered, budget = [], _BUDGET_BYTES - sum(len(heat or "") for heat in heat_maps)
    with FileReader() as reader:
        for index, (row, case) in enumerate(cases.to_dict("index").items()):
            photograph = _load_photograph(reader, partition, row)
            image = _encode_within(photograph, budget / (len(cases) - index))
            budget -= len(image)
            rendered.append(GalleryCase(**case, image=image, heat=heat_maps[index]))
    return rendered


def _load_photograph(reader: FileReader, partition: Partition, row: int) -> Image.Image:
    """The original file, or the model's input if that file is gone or has changed."""
    with suppress(Refusal):
        content = reader.read(partition.table["location"][row])
        if hashlib.sha256(content).hexdigest() == partition.table["content_hash"][row]:
            return photographs.decode_photograph(content, _PHOTOGRAPH_SIDES[0])
    return Image.fromarray(partition.pixels[row])


def _encode_within(photograph: Image.Image, max_bytes: float) -> str:
    """At the largest of _PHOTOGRAPH_SIDES that fits in `max_bytes`, or else at the smallest."""
    for side in _PHOTOGRAPH_SIDES:
        resized = photograph.copy()
        resized.thumbnail((side, side))
        if len(encoded := photographs.encode_image(resized)) <= max_bytes:
            break
    return encoded


def _render_masks(model: "Model", partition: Partition, cases: pd.DataFrame) -> list[GalleryCase]:
    """Evenly spaced from the lowest Dice to the highest, so that the sample is unbiased."""
    if "dice" in cases and cases["has_mask"].any():
        cases = cases[cases["has_mask"]].sort_values("dice")
    indices = np.linspace(0, len(cases) - 1, min(_MAX_CASES, len(cases))).round().astype(int)
    cases = cases.iloc[indices]
    pixels = partition.pixels[cases.index]
    masks = model.score(pixels).masks
    if masks is None:
        return []
    responses = model.compute_gabor_responses(pixels)
    rendered = []
    for index, (row, case) in enumerate(cases.to_dict("index").items()):
        image = _resize_image(pixels[index])
        if case["has_mask"]:
            image = _draw_mask(image, partition.masks[row], overlays.TRUE_MASK_COLOR)
        image = _draw_mask(image, masks[index], overlays.PREDICTED_MASK_COLOR)
        if responses is not None:
            response = responses[index].astype(np.float32)
            bounds = np.quantile(response, [0.01, 0.995])
            case["gabor"] = _encode_thumbnail(np.interp(response, bounds, (0, 255)))
        rendered.append(GalleryCase(**case, image=_encode_thumbnail(image)))
    return rendered


def _resize_image(image: np.ndarray) -> np.ndarray:
    method = cv2.INTER_AREA if len(image) > _IMAGE_SIZE else cv2.INTER_LINEAR
    return cv2.resize(image, (_IMAGE_SIZE, _IMAGE_SIZE), interpolation=method)


def _draw_mask(image: np.ndarray, mask: np.ndarray, color: tuple[int, int, int]) -> np.ndarray:
    return overlays.draw_outline(image, _resize_image(mask.astype(np.float32)) > 0.5, color)


def _encode_thumbnail(image: np.ndarray) -> str:
    return photographs.encode_image(Image.fromarray(_resize_image(image.astype(np.uint8))))
