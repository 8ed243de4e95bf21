"""A small run beside one busy process, against the same run alone.

OMP_WAIT_POLICY and OMP_NUM_THREADS are inherited, so other values can be compared.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.commands import measure_command
from melaflow.sources import synthetic

_SETTINGS = [
    "methods=covd",
    "covd_backbones=resnet18",
    "weights=none",
    "image_size=96",
    "covd_epochs=4",
    "gpus=0",
]


def measure_run(data: Path) -> dict[str, float]:
    """The seconds of a run with an empty cache, and of its training step."""
    with tempfile.TemporaryDirectory() as name:
        os.environ["MELAFLOW_CACHE"] = str(Path(name, "cache"))
        store = Path(name, "store")
        settings = [f"--parameter={setting}" for setting in _SETTINGS]
        seconds, _ = measure_command(
            "run", "--data", data, "--preset", "quick", *settings, "--store", store, "--name", "it"
        )
        steps = json.loads((store / "runs/it/parameters.json").read_text())["step_seconds"]
    return {"A small run": seconds, "Its covd step": steps["covd/resnet18"]}


def main() -> None:
    # So that neither run reads the libraries from disk.
    subprocess.run([sys.executable, "-P", "-c", "import melaflow.covd.step, kfp"], check=True)
    with tempfile.TemporaryDirectory() as name:
        data = Path(name, "data")
        synthetic.generate_dataset(data, lesions=300)
        alone = measure_run(data)
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy_process:
            try:
                beside = measure_run(data)
            finally:
                busy_process.kill()
    for title, seconds in alone.items():
        times = f"{beside[title]:.1f} s beside one busy process, {seconds:.1f} s alone"
        print(f"{title}: {times}, {beside[title] / seconds:.2f}x")


if __name__ == "__main__":
    main()
