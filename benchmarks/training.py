"""The time from JPEG files to a given validation AUC: melaflow against a tuned timm script.

A cosine schedule needs its length in advance, so each side trains anew for more and more epochs,
until its mean AUC over the seeds reaches the target. Each run is a process that is timed from its
start to saved weights, so imports, decoding, warm-up and compilation count. Scoring doesn't.
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

from melaflow import process_setup

BACKBONE = "resnest14d.gluon_in1k"


class Trial(NamedTuple):
    variant: str
    """melaflow, melaflow-progressive, timm or timm-compiled."""
    epochs: int
    seed: int


def run_melaflow(
    directory: Path, options: argparse.Namespace, trial: Trial, parent: Connection
) -> None:
    process_setup.tune_process()  # As every step does.

    from melaflow.covd.settings import CovdSettings
    from melaflow.covd.step import build_member, train_member
    from melaflow.dataset.ingest import ingest_listing
    from melaflow.dataset.partition import Partition
    from melaflow.settings import DataSettings, IngestSettings
    from melaflow.sources.listing import scan_sources
    from melaflow.training.member import serialize_weights

    with tempfile.TemporaryDirectory() as workspace:
        os.environ["MELAFLOW_CACHE"] = workspace  # Or it would resume from a checkpoint.
        listing = scan_sources(DataSettings(data=[str(directory / "train")]))
        ingest_listing(listing, IngestSettings(image_size=224), Path(workspace, "data"))
        data = Partition.open(Path(workspace, "data"))
        settings = CovdSettings(
            seed=trial.seed,
            covd_epochs=trial.epochs,
            batch_size=options.batch_size,
            weights=options.weights,
            targets="binary",
            views=1,
            covd_max_size=options.size,
            covd_progressive_resizing=trial.variant == "melaflow-progressive",
        )
        member = build_member(data, BACKBONE, settings)
        train_member(member, data, settings)
        Path(workspace, "weights").write_bytes(serialize_weights(member))
        parent.send("trained")

    from benchmarks.scoring import build_model

    scores = build_model([member]).predict(directory / "validation")
    labels = scores["path"].map(lambda path: Path(path).parent.name == "melanoma")
    parent.send((labels.to_numpy(int), scores["probability"].to_numpy()))


def run_peer(
    directory: Path, options: argparse.Namespace, trial: Trial, parent: Connection
) -> None:
    import torch

    from benchmarks import timm_peer

    # A spawned process would otherwise spawn its loader's workers too, which is slower than usual.
    multiprocessing.set_start_method("fork", force=True)
    torch.manual_seed(trial.seed)
    model = timm_peer.train_model(
        directory / "train",
        timm_peer.create_model(BACKBONE, options.file),
        size=options.size,
        epochs=trial.epochs,
        batch_size=options.batch_size,
        compiled=trial.variant == "timm-compiled",
    )
    with tempfile.TemporaryFile() as file:
        torch.save(model.state_dict(), file)
    parent.send("trained")
    probabilities, classes = timm_peer.predict_directory(
        [model], directory / "validation", options.size
    )
    parent.send(((classes == 0).int().numpy(), probabilities.numpy()))


def measure_trial(
    trial: Trial, directory: Path, options: argparse.Namespace, timeout: float | None = None
) -> tuple[float, float] | None:
    """The training time and the validation AUC, or None on timeout."""
    from melaflow.evaluation.metrics import compute_auc

    context = multiprocessing.get_context("spawn")
    results, child = context.Pipe(duplex=False)
    target = run_melaflow if trial.variant.startswith("melaflow") else run_peer
    process = context.Process(target=target, args=(directory, options, trial, child))
    started = time.perf_counter()
    process.start()
    child.close()
    if not results.poll(timeout):
        process.kill()
        print(f"  {trial}: stopped after {timeout:.1f} s", flush=True)
        return None
    results.recv()
    seconds = time.perf_counter() - started
    auc = compute_auc(*results.recv())
    process.join()
    print(f"  {trial}: {seconds:.1f} s, AUC {auc:.3f}", flush=True)
    return seconds, auc


def measure_time_to_auc(
    variant: str, directory: Path, options: argparse.Namespace
) -> tuple[int, float] | None:
    """The first of `options.epochs` that reaches `options.auc`, and its mean time."""
    for epochs in options.epochs:
        trials = [Trial(variant, epochs, seed) for seed in range(options.seeds)]
        seconds, aucs = zip(*(measure_trial(t, directory, options) for t in trials), strict=True)
        if statistics.mean(aucs) >= options.auc:
            return epochs, statistics.mean(seconds)
    print(f"{variant} doesn't reach an AUC of {options.auc}.", flush=True)
    return None


def main() -> None:
    from benchmarks import jpegs
    from benchmarks.timing import print_comparison
    from melaflow.training import weights

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="a labelled data set; without it, generated images")
    parser.add_argument("--images", type=int, default=1280, help="in train, and in validation")
    parser.add_argument("--auc", type=float, default=0.86)
    parser.add_argument("--size", type=int, default=128, help="input size on both sides")
    parser.add_argument("--epochs", type=int, nargs="+", default=[1, 2, 3, 4, 6, 8, 12, 16])
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--weights", default="pretrained")
    parser.add_argument("--cores", type=int, nargs="+", default=[len(os.sched_getaffinity(0))])
    options = parser.parse_args()
    options.file = weights.locate_weights(BACKBONE, options.weights)
    available = sorted(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        jpegs.write_jpegs(options.data, directory, options.images, options.images)
        os.sync()  # Or writing those files would slow the first trial.
        for cores in options.cores:
            os.sched_setaffinity(0, available[:cores])
            measure_time_to_auc("melaflow-progressive", directory, options)
            own, peer = (measure_time_to_auc(v, directory, options) for v in ("melaflow", "timm"))
            if own and peer:
                epochs, seconds = peer
                trial = Trial("timm-compiled", epochs, 0)
                compiled = measure_trial(trial, directory, options, timeout=seconds)
                title = f"Training to an AUC of {options.auc} on {cores} cores"
                print_comparison(title, own[1], compiled[0] if compiled else seconds)


if __name__ == "__main__":
    main()
