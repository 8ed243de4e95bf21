"""Directories of 600x450 JPEGs, as HAM10000 is published, from any labelled source."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

from melaflow.dataset.ingest import ingest_listing
from melaflow.dataset.partition import Partition
from melaflow.dataset.split import split_dataset
from melaflow.settings import DataSettings, IngestSettings, SplitSettings
from melaflow.sources import synthetic
from melaflow.sources.listing import scan_sources


def write_jpegs(
    data: str | None, output_directory: Path, train_count: int, validation_count: int
) -> None:
    """{train,validation}/{melanoma,other}/ID.jpg, split by group. Synthetic without `data`."""
    with tempfile.TemporaryDirectory() as name:
        workspace = Path(name)
        if data is None:
            synthetic.generate_dataset(workspace / "raw", lesions=2 * train_count)
        listing = scan_sources(DataSettings(data=[data or str(workspace / "raw")]))
        ingest_listing(listing, IngestSettings(image_size=224), workspace / "all")
        parts = ("train", "validation", "test", "mask_source", "record")
        split_dataset(
            workspace / "all", SplitSettings(), None, **{part: workspace / part for part in parts}
        )
        for part, count in (("train", train_count), ("validation", validation_count)):
            _write_partition(Partition.open(workspace / part), output_directory / part, count)


def _write_partition(part: Partition, output_directory: Path, count: int) -> None:
    directories = [output_directory / "other", output_directory / "melanoma"]
    for directory in directories:
        directory.mkdir(parents=True)
    labels = part.table["label"].to_numpy()

    def save_row(row: int) -> None:
        image = Image.fromarray(part.pixels[row]).resize((600, 450), Image.Resampling.BICUBIC)
        # The published files are barely compressed, which is what makes them slow to decode.
        image.save(directories[labels[row]] / f"{row}.jpg", quality=100, subsampling=0)

    with ThreadPoolExecutor() as pool:
        list(pool.map(save_row, np.random.default_rng(0).permutation(len(labels))[:count]))
