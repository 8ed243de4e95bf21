"""Ingest against Pillow's open and resize on as many threads, and `inspect` and the scan alone.

melaflow's time covers all of scan and ingest: table, fingerprint, hashes, near-duplicates and
writing. The peer only decodes. A retraining is an ingest in which 5% of the images are new.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.timing import measure_median_seconds, print_comparison
from melaflow.dataset.decode_cache import DecodeCache
from melaflow.dataset.ingest import ingest_listing
from melaflow.parallel import get_thread_count
from melaflow.settings import DataSettings, IngestSettings
from melaflow.sources import synthetic
from melaflow.sources.listing import scan_sources
from melaflow.version import compute_code_digest

_SIZE = 224
_NEW_IMAGE_INTERVAL = 20
# Size, how many files are timed, and the published files' JPEG options.
_CASES = [
    ((600, 450), 4000, {"quality": 100, "subsampling": 0}),
    ((6000, 4000), 64, {"quality": 75}),
]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="a labelled data set, on which to time inspect")
    parser.add_argument("--originals", type=Path, help="a directory of 600x450 and 6000x4000 JPEGs")
    parser.add_argument("--cores", type=int, nargs="+", help="core counts to compare (Linux only)")
    parser.add_argument("--repeats", type=int, default=3, help="timings in each median")
    options = parser.parse_args(arguments)
    for core_count in options.cores or []:
        if not 1 <= core_count <= get_thread_count():
            parser.error(f"--cores {core_count} must be from 1 to {get_thread_count()}")
    for size, count, save_options in _CASES:
        with tempfile.TemporaryDirectory() as name:
            workspace = Path(name)
            os.environ["MELAFLOW_CACHE"] = str(workspace / "cache")
            originals = _find_originals(options.originals, size) or _generate_originals(
                workspace, size, save_options
            )
            kind = "generated" if originals[0].is_relative_to(workspace) else "real"
            title = f"Ingest of {count} {kind} {size[0]}x{size[1]} JPEGs"
            paths = _write_dataset(originals, count, workspace / "data")
            if options.cores:
                _compare_core_counts(title, paths, workspace, options.cores, options.repeats)
            else:
                _compare_with_pillow(title, paths, workspace, options.repeats)
                _time_retraining(workspace, options.repeats)
    if options.data:
        command = [Path(sys.executable).with_name("melaflow"), "inspect", options.data]
        inspect_seconds, scan_seconds = measure_median_seconds(
            lambda: subprocess.run(command, check=True, capture_output=True),
            lambda: scan_sources(DataSettings(data=[options.data])).fingerprint,
            repeats=3,
        )
        print(f"melaflow inspect: {inspect_seconds:.3g} s; the scan alone: {scan_seconds:.3g} s")


def _find_originals(directory: Path | None, size: tuple[int, int]) -> list[Path]:
    paths = sorted(directory.glob("*.jpg")) if directory else []
    return [path for path in paths if Image.open(path).size == size]


def _generate_originals(
    workspace: Path, size: tuple[int, int], save_options: dict[str, int]
) -> list[Path]:
    synthetic.generate_dataset(workspace / "generated", lesions=3)
    paths = sorted((workspace / "generated" / "images").iterdir())
    for path in paths:
        Image.open(path).resize(size).save(path, **save_options)
    return paths


def _write_dataset(originals: list[Path], count: int, directory: Path) -> list[Path]:
    directory.mkdir()
    paths = [directory / f"{index}.jpg" for index in range(count)]
    for path, original in zip(paths, islice(cycle(originals), count), strict=True):
        # Bytes after a JPEG's end make each file a different one.
        path.write_bytes(original.read_bytes() + path.stem.encode())
    (directory / "labels.csv").write_text("id,dx\n" + "".join(f"{p.stem},nv\n" for p in paths))
    return paths


def _ingest_dataset(workspace: Path, *, is_first: bool = False) -> None:
    """As the check and ingest steps. The first ingest omits the images that a retraining adds."""
    listing = scan_sources(DataSettings(data=[str(workspace / "data")]))
    output_directory = workspace / ("first" if is_first else "out")
    if is_first:
        records = [r for index, r in enumerate(listing.records) if index % _NEW_IMAGE_INTERVAL]
        listing = replace(listing, records=records)
    cache = DecodeCache(compute_code_digest(), _SIZE, str(output_directory))
    ingest_listing(listing, IngestSettings(image_size=_SIZE), output_directory, cache)


def _compare_with_pillow(title: str, paths: list[Path], workspace: Path, repeats: int) -> float:
    """Print the comparison, and return melaflow's seconds."""

    def read_resized(path: Path) -> np.ndarray:
        with Image.open(path) as image:
            return np.asarray(image.resize((_SIZE, _SIZE)))

    def run_pillow() -> None:
        with ThreadPoolExecutor(get_thread_count()) as pool:
            list(pool.map(read_resized, paths))

    seconds, _, peer_seconds = measure_median_seconds(
        lambda: _ingest_dataset(workspace),
        lambda: shutil.rmtree(workspace / "out"),  # The next ingest would reuse it.
        run_pillow,
        repeats=repeats,
        warm_up=False,
    )
    print_comparison(f"{title} on {get_thread_count()} threads", seconds, peer_seconds)
    return seconds


def _time_retraining(workspace: Path, repeats: int) -> None:
    _ingest_dataset(workspace, is_first=True)
    seconds, _ = measure_median_seconds(
        lambda: _ingest_dataset(workspace),
        lambda: shutil.rmtree(workspace / "out"),
        repeats=repeats,
        warm_up=False,
    )
    print(f"  in a retraining: {seconds:.4g} s", flush=True)


def _compare_core_counts(
    title: str, paths: list[Path], workspace: Path, core_counts: list[int], repeats: int
) -> None:
    cores, seconds = sorted(os.sched_getaffinity(0)), {}
    for count in sorted(core_counts):
        os.sched_setaffinity(0, cores[:count])
        seconds[count] = _compare_with_pillow(title, paths, workspace, repeats)
        if count > 1 and 1 in seconds:
            speedup = seconds[1] / seconds[count]
            serial_fraction = (count / speedup - 1) / (count - 1)  # Karp and Flatt's
            print(f"  {speedup:.2f} times one core's speed; serial fraction {serial_fraction:.1%}")
    os.sched_setaffinity(0, cores)


if __name__ == "__main__":
    main()
