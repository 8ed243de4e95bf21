"""From JPEG files to probabilities: `Model.predict` against a timm loop.

Both run the same backbones in float32, at the same size and on as many views. The time doesn't
depend on the weights, so they are random. Each side has a process of its own, since melaflow
configures the allocator and the thread pools, and its time starts once the model is loaded.
"""

import argparse
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

from melaflow import process_setup

if TYPE_CHECKING:
    from melaflow.model.scoring import Model
    from melaflow.training.member import Member


def build_model(members: list["Member"]) -> "Model":
    """The mean of the members' logits."""
    from melaflow.model.description import ModelDescription
    from melaflow.model.network import Blend
    from melaflow.model.scoring import Model

    network = Blend(members)
    network.calibration.weight.data.fill_(1 / len(members))
    network.calibration.bias.data.zero_()
    description = ModelDescription.model_construct(image_size=224, thresholds={"final": 0.5})
    return Model(network, description)


def time_melaflow(directory: Path, options: argparse.Namespace) -> float:
    process_setup.tune_process()

    from melaflow.covd.member import CovdMember

    model = build_model([CovdMember(name, 2, 224, options.views) for name in options.backbones])
    started = time.perf_counter()
    model.predict(directory)
    return time.perf_counter() - started


def time_peer(directory: Path, options: argparse.Namespace) -> float:
    from benchmarks import timm_peer

    multiprocessing.set_start_method("fork", force=True)  # For the loader's workers.
    models = [timm_peer.create_model(name, None) for name in options.backbones]
    started = time.perf_counter()
    timm_peer.predict_directory(models, directory, views=options.views)
    return time.perf_counter() - started


def main() -> None:
    from benchmarks import jpegs
    from benchmarks.timing import print_comparison

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="a labelled data set; without it, generated images")
    parser.add_argument("--images", type=int, default=160)
    parser.add_argument("--backbones", nargs="+", default=["resnest14d.gluon_in1k"])
    parser.add_argument("--views", type=int, choices=[1, 2, 4], default=2)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    context = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as name,
        ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool,
    ):
        jpegs.write_jpegs(options.data, Path(name), options.images, 0)
        arguments = (Path(name, "train"), options)
        samples = [
            [pool.submit(side, *arguments).result() for side in (time_melaflow, time_peer)]
            for _ in range(options.repeats)
        ]
    title = f"Scoring {options.images} files with {', '.join(options.backbones)}"
    print_comparison(title, *map(statistics.median, zip(*samples, strict=True)))


if __name__ == "__main__":
    main()
