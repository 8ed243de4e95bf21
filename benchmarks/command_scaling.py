"""Each command's time, from its start to its result, on a small input and on ten times that.

The backbone is tiny and `adapt` trains one epoch, so that the time is melaflow's own. `promote` and
`push` use a MinIO on loopback, whose `minio` program must be on PATH. `submit` uses the tests' fake
of KFP's REST API, so its time is the client's: it includes no real API server, network or pod.
"""

import json
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack, chdir, closing
from pathlib import Path

from benchmarks.commands import measure_command
from benchmarks.scale import SETTINGS, generate_images
from melaflow.sources.synthetic import generate_dataset
from melaflow.store import open_store
from tests.cluster.fake_kfp_server import IMAGE, FakeKfpServer
from tests.minio_server import MinioServer

IMAGE_COUNT = 150
FILE_COUNT = 500
RUN_COUNT = 20
SOURCE_COUNT = 20
FACTORS = (1, 10)


def print_scaling(
    title: str, count: int, unit: str, build_arguments: Callable[[int], Sequence[str]]
) -> None:
    """`build_arguments` receives the size of the input."""
    counts = [count * factor for factor in FACTORS]
    small, large = (measure_command(*build_arguments(each))[0] for each in counts)
    times = f"{small:.2f} s and {large:.2f} s, {large / small:.1f}x"
    print(f"{title}, {counts[0]:,} and {counts[1]:,} {unit}: {times}", flush=True)


def train_parent_run() -> None:
    generate_dataset(Path("public"), lesions=100)
    settings = [f"--parameter={setting}" for setting in (*SETTINGS, "covd_max_size=52", "views=1")]
    measure_command("run", "--data", "public", "--preset", "quick", *settings, "--name", "parent")


def measure_model_commands() -> None:
    for factor in FACTORS:
        generate_images(Path(f"clinic-{IMAGE_COUNT * factor}"), IMAGE_COUNT * factor)
    commands = {
        "adapt": "adapt --model parent --data clinic-{0} --name adapted-{0} -p adapt_epochs=1",
        "compare --data": "compare parent parent-copy --data clinic-{0} --out compare-{0}.html",
        "the review page": "predict clinic-{0} --model parent --out review-{0}.html",
    }
    shutil.copytree("store/runs/parent", "store/runs/parent-copy")
    for title, command in commands.items():
        print_scaling(title, IMAGE_COUNT, "images", lambda n, c=command: c.format(n).split())
    for count in (IMAGE_COUNT * factor for factor in FACTORS):
        parameters = json.loads(Path(f"store/runs/adapted-{count}/parameters.json").read_bytes())
        steps = ", ".join(f"{step} {s:.1f} s" for step, s in parameters["step_seconds"].items())
        print(f"adapt's steps, {count:,} images: {steps}", flush=True)


def measure_promote(bucket: str) -> None:
    def prepare_store(run_count: int) -> list[str]:
        """A store with a champion, and `run_count` copies of the parent run."""
        location = f"{bucket}/store-{run_count}"
        source, store = open_store("store/runs/parent"), open_store(location)
        for key in source.list():
            content = source.read(key)
            for index in range(run_count):
                store.write(f"runs/run-{index}/{key}", content)
        measure_command("promote", "run-0", "--store", location)
        return ["promote", "run-1", "--store", location]

    print_scaling("promote", RUN_COUNT, "runs", prepare_store)


def measure_push(bucket: str) -> None:
    for factor in FACTORS:
        generate_images(Path(f"export-{FILE_COUNT * factor}"), FILE_COUNT * factor)
    for title in ("push", "push again, unchanged"):
        print_scaling(
            title, FILE_COUNT, "files", lambda n: ["push", f"export-{n}", f"{bucket}/data-{n}"]
        )


def measure_submit(host: str) -> None:
    def build_arguments(source_count: int) -> list[str]:
        sources = [f"--data=s3://melaflow/data/clinic-{index}" for index in range(source_count)]
        return ["submit", "--host", host, "--image", IMAGE, *sources]

    print_scaling("submit", SOURCE_COUNT, "sources", build_arguments)


def main() -> None:
    program = shutil.which("minio") or sys.exit("minio is not on PATH.")
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        minio = MinioServer(Path(program).absolute(), directory)
        stack.enter_context(chdir(directory))
        os.environ.update(minio.env, MELAFLOW_STORE="store", MELAFLOW_CACHE=f"{directory}/cache")
        train_parent_run()
        measure_model_commands()
        minio.start()
        stack.callback(minio.kill)
        measure_promote(minio.bucket())
        measure_push(minio.bucket())
        measure_submit(stack.enter_context(closing(FakeKfpServer())).host)


if __name__ == "__main__":
    main()
