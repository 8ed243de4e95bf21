"""How many copies the near-duplicate search finds, and which images it joins across lesions."""

import argparse
import io
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image, ImageEnhance, ImageOps

from melaflow.dataset.groups import compute_group_ids
from melaflow.dataset.perceptual_hash import compute_signature
from melaflow.images.decoder import decode_image
from melaflow.settings import DataSettings
from melaflow.sources.connected_components import find_components
from melaflow.sources.files import FileReader
from melaflow.sources.listing import scan_sources
from melaflow.sources.stream import read_pixels

type Transform = Callable[[Image.Image], Image.Image]

_SIZE = 224
_SAMPLE_COUNT = 500


def add_ring(image: Image.Image, radius: float, edge_width: float, color: str) -> Image.Image:
    """A ring that is slightly off centre, as real ones are. Lengths are fractions of the side."""
    y, x = np.ogrid[: image.height, : image.width]
    distance = np.hypot(y / image.height - 0.48, x / image.width - 0.52)
    opacity = ((radius - distance) / edge_width + 0.5).clip(0, 1)
    mask = Image.fromarray((255 * opacity).astype(np.uint8))
    return Image.composite(image, Image.new("RGB", image.size, color), mask)


def add_border(image: Image.Image, fractions: Sequence[float], color: str) -> Image.Image:
    """`fractions` of the image's width are added on the left, top, right and bottom."""
    left, top, right, bottom = (round(fraction * image.width) for fraction in fractions)
    return ImageOps.expand(image, (left, top, right, bottom), color)


FRAMES: dict[str, Transform] = {
    "ring": partial(add_ring, radius=0.47, edge_width=0.02, color="black"),
    "ring in the corners": partial(add_ring, radius=0.6, edge_width=0.02, color="black"),
    "narrow ring": partial(add_ring, radius=0.25, edge_width=0.02, color="black"),
    "soft ring": partial(add_ring, radius=0.4, edge_width=0.2, color="black"),
    "white ring": partial(add_ring, radius=0.42, edge_width=0.04, color="white"),
    "black border": partial(add_border, fractions=(0.2, 0.1, 0.05, 0.15), color="black"),
    "white border": partial(add_border, fractions=(0.4, 0.3, 0.2, 0.4), color="white"),
    "grey letterbox": partial(add_border, fractions=(0, 0.3, 0, 0.3), color="#727272"),
}
_TRANSFORMS: dict[str, tuple[Transform, int]] = {
    "JPEG quality 75": (lambda image: image, 75),
    "JPEG quality 30": (lambda image: image, 30),
    "half the size, quality 75": (lambda image: image.reduce(2), 75),
    "twice the size, quality 75": (lambda image: image.resize((2 * image.width,) * 2), 75),
    "20% darker, quality 75": (lambda image: ImageEnhance.Brightness(image).enhance(0.8), 75),
    "5% cropped off one side": (lambda i: i.crop((i.width // 20, 0, i.width, i.height)), 90),
    **{
        f"{method.name.lower()}, quality 75": (partial(Image.Image.transpose, method=method), 75)
        for method in Image.Transpose
    },
}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", action="append", required=True)
    parser.add_argument("--pairs", type=Path, help="a CSV of image ids that show one lesion")
    options = parser.parse_args(arguments)
    records = scan_sources(DataSettings(data=options.data)).records
    images = read_pixels([record.location for record in records], _SIZE)
    originals = [
        "" if image.pixels is None else compute_signature(image.pixels) for image in images
    ]
    (clusters,) = _compute_clusters(originals)

    lesions = find_components([record.links for record in records])
    joins = [
        (records[first].image_id, record.image_id)
        for record, lesion, first in zip(records, lesions, clusters, strict=True)
        if lesions[first] != lesion
    ]
    print(f"{len(joins)} joins across lesions among {len(records):,} images: {joins}")
    if options.pairs:
        cluster = dict(zip((record.image_id for record in records), clusters, strict=True))
        pairs = pd.read_csv(options.pairs, dtype=str).to_numpy()
        print(f"{sum(cluster[a] == cluster[b] for a, b in pairs)} of {len(pairs)} given pairs")

    # One readable image of each lesion and cluster, so that any join within the sample is false.
    distinct = [i for i, text in enumerate(originals) if text and i == lesions[i] == clusters[i]]
    indexes = distinct[:: max(1, len(distinct) // _SAMPLE_COUNT)][:_SAMPLE_COUNT]
    with FileReader() as reader:
        contents = [reader.read(records[index].location) for index in indexes]
    for name, (transform, quality) in _TRANSFORMS.items():
        copies = [_compute_signature(_encode_copy(each, transform, quality)) for each in contents]
        original_ids, copy_ids = _compute_clusters(originals, copies)
        print(f"{name}: {(original_ids[indexes] == copy_ids).sum()} of {len(contents)} copies")
    for name, add_frame in FRAMES.items():
        print(f"{name}: {_measure_frame([_encode_copy(each, add_frame, 90) for each in contents])}")


def _measure_frame(contents: list[bytes]) -> str:
    """Joins among different lesions in one frame, and with their small, rotated copies."""

    def transform(image: Image.Image) -> Image.Image:
        return image.reduce(2).transpose(Image.Transpose.ROTATE_90)

    originals = [_compute_signature(content) for content in contents]
    copies = [_compute_signature(_encode_copy(content, transform, 75)) for content in contents]
    original_ids, copy_ids = _compute_clusters(originals, copies)
    version_1 = [text.partition(":")[0] for text in originals]
    stored_ids, stored_copy_ids = _compute_clusters(version_1, copies)
    half = len(contents) // 2
    training_ids, other_ids = _compute_clusters(version_1[:half], originals[half:])
    return (
        f"{len(set(original_ids))} groups and {(original_ids == copy_ids).sum()} copies "
        f"of {len(contents)}; "
        f"version 1 signatures match {(stored_ids == stored_copy_ids).sum()} copies "
        f"and {np.isin(other_ids, training_ids).sum()} of {len(other_ids)} other lesions"
    )


def _encode_copy(content: bytes, transform: Transform, quality: int) -> bytes:
    copy = io.BytesIO()
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(content))).convert("RGB")
    transform(image).save(copy, "JPEG", quality=quality)
    return copy.getvalue()


def _compute_signature(content: bytes) -> str:
    return compute_signature(decode_image(content, _SIZE))


def _compute_clusters(*signature_lists: list[str]) -> list[np.ndarray]:
    blank = {"group": "", "content_hash": "", "links": ""}
    return compute_group_ids(
        *(pd.DataFrame({"signature": each, **blank}) for each in signature_lists)
    )


if __name__ == "__main__":
    main()
