"""`melaflow serve` against `Model.predict`, on the same files.

python -m benchmarks.serving [STORE IMAGE_DIRECTORY]

Without arguments, the model has the networks of `quick`, trained for one epoch on generated images.
"""

import base64
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import urllib3

import melaflow
from benchmarks import jpegs
from benchmarks.commands import measure_command

IMAGE_COUNT = 256
CLIENT_COUNT = 16
SINGLE_REQUEST_COUNT = 30


def measure_serving(store: str, directory: str) -> None:
    files = sorted(Path(directory).rglob("*.jpg"))[:IMAGE_COUNT]
    model = melaflow.load(store)
    model.predict(files[:CLIENT_COUNT])
    start_time = time.perf_counter()
    model.predict(files)
    predict_ms = 1000 * (time.perf_counter() - start_time) / len(files)

    command = [Path(sys.executable).with_name("melaflow"), "serve", "--store", store, "--port", "0"]
    pool = urllib3.PoolManager(maxsize=CLIENT_COUNT)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        assert server.stderr is not None
        url = next(line for line in server.stderr if "Listening" in line).split()[-1]

        def time_request(file: Path) -> float:
            data = [base64.b64encode(file.read_bytes()).decode()]
            tensor = {"name": "image", "datatype": "BYTES", "shape": [1], "data": data}
            body, sent_at = json.dumps({"inputs": [tensor]}), time.perf_counter()
            response = pool.request("POST", f"{url}/v2/models/melaflow/infer", body=body)
            assert response.status == 200, response.data
            return 1000 * (time.perf_counter() - sent_at)

        try:
            single_ms = statistics.median(map(time_request, files[:SINGLE_REQUEST_COUNT]))
            start_time = time.perf_counter()
            with ThreadPoolExecutor(CLIENT_COUNT) as executor:
                list(executor.map(time_request, files))
            load_ms = 1000 * (time.perf_counter() - start_time) / len(files)
        finally:
            server.terminate()
    print(f"predict: {predict_ms:.1f} ms an image")
    print(f"serve, {CLIENT_COUNT} clients: {load_ms:.1f} ms an image, {load_ms / predict_ms:.2f}x")
    print(f"serve, one request at a time: a median of {single_ms:.0f} ms")


def measure_generated_model() -> None:
    with tempfile.TemporaryDirectory() as name:
        os.environ["MELAFLOW_CACHE"] = f"{name}/cache"
        jpegs.write_jpegs(None, Path(name), IMAGE_COUNT, 0)
        settings = ["weights=none", "covd_epochs=1", "unet_epochs=1", "resnet_epochs=1"]
        # With equal weights, no member is skipped.
        options = [f"--parameter={setting}" for setting in (*settings, "calibrate=false")]
        data, store = f"{name}/train", f"{name}/store"
        measure_command("run", "--data", data, "--preset", "quick", "--store", store, *options)
        measure_serving(store, data)


if __name__ == "__main__":
    measure_serving(*sys.argv[1:]) if sys.argv[1:] else measure_generated_model()
