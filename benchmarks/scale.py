"""How time and memory grow from 10,000 generated images to 100,000.

The backbone is tiny, so that the time is that of data handling, which is what could grow faster
than the number of images.
"""

import json
import os
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.commands import measure_command

SETTINGS = [
    "image_size=128",
    "methods=covd",
    "covd_backbones=test_resnet",
    "weights=none",
    "covd_epochs=1",
]


def generate_images(directory: Path, count: int) -> None:
    rng = np.random.default_rng(0)
    rows = ["image_id,lesion_id,dx"]
    (directory / "images").mkdir(parents=True)
    for index in range(count):
        noise = Image.fromarray(rng.integers(0, 256, (6, 8, 3), np.uint8))
        noise.resize((160, 120), Image.Resampling.BILINEAR).save(directory / f"images/{index}.jpg")
        lesion = index * 3 // 4
        rows.append(f"{index},L{lesion},{'nv' if lesion % 9 else 'mel'}")
    (directory / "labels.csv").write_text("\n".join(rows))


def measure_run(count: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as name:
        data, store = Path(name, "data"), Path(name, "store")
        os.environ["MELAFLOW_CACHE"] = str(Path(name, "cache"))
        generate_images(data, count)
        settings = [f"--parameter={setting}" for setting in SETTINGS]
        run_seconds, memory = measure_command(
            "run", "--data", data, "--preset", "quick", *settings, "--store", store, "--name", "it"
        )
        steps = json.loads((store / "runs/it/parameters.json").read_text())["step_seconds"]
        predict, predict_memory = measure_command("predict", data / "images", "--store", store)
    measurements = {f"{step}, s": seconds for step, seconds in steps.items()}
    return measurements | {
        "whole run, s": run_seconds,
        "whole run, GiB": memory,
        "predict, s": predict,
        "predict, GiB": predict_memory,
    }


if __name__ == "__main__":
    small, large = measure_run(10_000), measure_run(100_000)
    for name, value in small.items():
        print(f"{name}: {value:.2f} and {large[name]:.2f}, {large[name] / value:.1f}x")
