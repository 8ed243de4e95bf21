"""The wall time and peak memory of the local commands and the Python API, on a `quick` run."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

_API_SCRIPT = "import sys, melaflow; melaflow.load(sys.argv[1]).predict(sys.argv[2])"


def measure_command(*arguments: str | Path, program: str = "melaflow") -> tuple[float, float]:
    """Seconds, and the GiB resident in the largest process, of one command."""
    command = [Path(sys.executable).with_name(program), *arguments]
    with tempfile.TemporaryFile() as log:
        started = time.perf_counter()
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=log, stderr=log).pid, 0)
        seconds = time.perf_counter() - started
        if status:
            log.seek(0)
            sys.exit(log.read().decode())
    return seconds, usage.ru_maxrss / 2**20


def print_measurement(name: str, repeats: list[list[str]], program: str = "melaflow") -> None:
    seconds, memory = zip(
        *(measure_command(*each, program=program) for each in repeats), strict=True
    )
    print(f"{name}: {statistics.median(seconds):.2f} s, {max(memory):.2f} GiB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="a data set that was run with --preset quick")
    parser.add_argument("--store", required=True, help="the store of that run")
    parser.add_argument("--run", required=True, help="its name")
    parser.add_argument("--image", required=True, help="one image to score")
    parser.add_argument("--external-data", required=True, help="labelled images outside that run")
    options = parser.parse_args()
    store = ["--store", options.store]
    model = ["--model", options.run, *store]
    rerun_names = [f"again-{time.time_ns()}-{index}" for index in range(3)]
    rerun = ["run", "--data", options.data, "--preset", "quick", *store, "--name"]
    with tempfile.TemporaryDirectory() as output_directory:
        print_measurement("--help", [["--help"]] * 3)
        print_measurement("inspect", [["inspect", options.data]] * 3)
        print_measurement("an unchanged rerun", [[*rerun, name] for name in rerun_names])
        print_measurement("runs", [["runs", *store]] * 3)
        print_measurement("compare", [["compare", options.run, rerun_names[0], *store]] * 3)
        print_measurement("prune --dry-run", [["prune", "--dry-run", *store]] * 3)
        print_measurement(
            "compile", [["compile", "--out", f"{output_directory}/pipeline.yaml"]] * 3
        )
        print_measurement("predict, one image", [["predict", options.image, *model]] * 3)
        run = f"{options.store}/runs/{options.run}"
        print_measurement(
            "Python, one image", [["-P", "-c", _API_SCRIPT, run, options.image]] * 3, "python"
        )
        print_measurement("evaluate", [["evaluate", "--data", options.external_data, *model]])
        print_measurement("export", [["export", *model, "--out", f"{output_directory}/onnx"]])


if __name__ == "__main__":
    main()
