"""The real command on a loopback port, with two tiny runs in its store."""

import base64
import json
import os
import re
import shutil
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event
from types import SimpleNamespace

import numpy as np
import pytest
import urllib3
from PIL import Image
from typer.testing import CliRunner

import melaflow
from melaflow.cli.app import app
from melaflow.serving import served_model
from melaflow.serving.request_body import MAX_BODY_BYTES
from melaflow.sources.synthetic import generate_dataset
from melaflow.store import open_store
from tests.cluster.control_plane import wait_until
from tests.pipelines.workspace import COMMAND
from tests.registry.conftest import train_job

pytestmark = pytest.mark.slow
TOKEN = "0123456789abcdef"
INFER = "/v2/models/melaflow/infer"
POOL = urllib3.PoolManager(maxsize=16, retries=False, timeout=60)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    root = tmp_path_factory.mktemp("serve")
    generate_dataset(root / "data", lesions=60)
    store = open_store(str(root / "store"))
    for seed, name in enumerate(("old", "new")):
        job = train_job(root / name, root / "data", covd_epochs=2, seed=seed)
        job.publish(store, name, promote=False)
    promote_run(store, "old")
    return store


@pytest.fixture(scope="module")
def files(store):
    return sorted((store.root.parent / "data/images").iterdir())[:8]


@pytest.fixture(scope="module")
def expected(store, files):
    return {name: melaflow.load(store.root, name).predict(files) for name in ("old", "new")}


def promote_run(store, name):
    assert CliRunner().invoke(app, ["promote", name, "--store", store.location]).exit_code == 0


@contextmanager
def start_server(store, token):
    with subprocess.Popen(
        [COMMAND, "serve", "--store", store.location, "--port", "0"],
        env=os.environ | {"MELAFLOW_SERVE_TOKEN": token},
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            url = next(line for line in process.stderr if "Listening" in line).split()[-1]

            def send_request(path, body=None, **headers):
                headers = {"Authorization": f"Bearer {token}"} | headers
                return POOL.request("POST" if body else "GET", url + path, body, headers=headers)

            yield SimpleNamespace(url=url, send_request=send_request)
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def server(store):
    with start_server(store, TOKEN) as server:
        yield server


def encode_request(datatype, shape, data=None):
    tensor = {"name": "image", "datatype": datatype, "shape": shape, "data": data}
    return json.dumps({"id": "7", "inputs": [tensor]}).encode()


def encode_files(*contents):
    texts = [base64.b64encode(content).decode() for content in contents]
    return encode_request("BYTES", [len(texts)], texts)


def read_outputs(response):
    assert response.status == 200, response.data
    return {output["name"]: output["data"] for output in response.json()["outputs"]}


@pytest.mark.parametrize("is_binary", [False, True])
@pytest.mark.parametrize("datatype", ["BYTES", "UINT8"])
def test_each_encoding_gets_the_probabilities_of_predict(server, store, files, datatype, is_binary):
    images = [file.read_bytes() for file in files[:3]]
    shape, data = [3], [base64.b64encode(content).decode() for content in images]
    binary = b"".join(len(content).to_bytes(4, "little") + content for content in images)
    if datatype == "UINT8":
        images = np.stack([Image.open(file).resize((40, 30)) for file in files[:3]])
        shape, data, binary = images.shape, images.ravel().tolist(), images.tobytes()
    body, headers = encode_request(datatype, shape, None if is_binary else data), {}
    if is_binary:
        body, headers = body + binary, {"Inference-Header-Content-Length": str(len(body))}
    response = server.send_request(INFER, body, **headers)
    outputs, reply = read_outputs(response), response.json()
    scores = melaflow.load(store.root, reply["model_version"]).predict(images)
    assert outputs == {name: pytest.approx(scores[name].tolist(), abs=1e-5) for name in outputs}
    assert list(outputs) == ["probability", "flagged", "unfamiliar"]
    assert (reply["id"], reply["parameters"]["threshold"]) == ("7", scores["threshold"][0])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b"{", "Invalid JSON"),
        (encode_request("FP32", [1], [0]), "inputs.0.datatype"),
        (encode_request("BYTES", [2], ["AA=="]), "number of files is not 2"),
        (encode_request("BYTES", [1], ["not base64"]), "base64"),
        (encode_request("BYTES", [1], [7]), "base64 text"),
        (encode_request("BYTES", [65], []), "at most 64"),
        (encode_request("UINT8", [1, 1, 1, 3], [0, 0, 256]), "from 0 to 255"),
        (encode_request("UINT8", [1, 1, 1, 3], [0, 0.5, 1]), "from 0 to 255"),
        (encode_request("UINT8", [1, 3, 2, 2], [0] * 12), "height, width, 3"),
        (encode_request("BYTES", [1], ["data:image/png;base64,AA=="]), "data: prefix"),
        (encode_files(b"text"), "Image 0 can't be scored"),
    ],
)
def test_an_invalid_request_gets_its_cause(server, body, message):
    response = server.send_request(INFER, body)
    assert response.status == 400
    assert message in response.json()["error"]


@pytest.mark.parametrize("is_chunked", [False, True])
def test_an_oversized_body_gets_the_limit_in_json(server, is_chunked):
    body = bytes(MAX_BODY_BYTES + 1)
    response = server.send_request(INFER, iter([body]) if is_chunked else body)
    assert (response.status, "32 MiB" in response.json()["error"]) == (413, True)


def test_a_compressed_body_is_refused_as_such(server):
    response = server.send_request(INFER, b"{}", **{"Content-Encoding": "gzip"})
    assert (response.status, "uncompressed" in response.json()["error"]) == (415, True)


def test_a_path_with_a_version_gets_only_that_run(server, files):
    [run] = server.send_request("/v2/models/melaflow").json()["versions"]
    for version, status in ((run, 200), ("other", 404)):
        path = f"/v2/models/melaflow/versions/{version}"
        assert server.send_request(path).status == status
        assert server.send_request(f"{path}/ready").status == status
        body = encode_files(files[0].read_bytes())
        assert server.send_request(f"{path}/infer", body).status == status
    assert "/v2/models/melaflow" in server.send_request(f"/v2/models/{run}").json()["error"]


def test_a_reply_on_a_reused_connection_waits_for_no_delayed_ack(server):
    def time_request():
        started = time.perf_counter()
        server.send_request("/v2")
        return time.perf_counter() - started

    # Linux acknowledges a connection's first 16 segments at once, and later ones after 40 ms.
    assert min([time_request() for _ in range(40)][20:]) < 0.03


def test_an_abandoned_upload_is_not_counted_as_a_server_error(server):
    head = f"POST {INFER} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {TOKEN}\r\n"
    with socket.create_connection(("127.0.0.1", urllib3.util.parse_url(server.url).port)) as client:
        client.sendall(f"{head}Content-Length: 9\r\n\r\n{{".encode())
    wait_until(lambda: b'status="499"' in server.send_request("/metrics").data)
    assert b'status="500"' not in server.send_request("/metrics").data


def test_a_token_must_be_ascii_and_its_scheme_may_be_lower_case(server, store):
    assert server.send_request("/v2", Authorization=f"bearer {TOKEN}").status == 200
    assert server.send_request("/v2", Authorization=f"Basic {TOKEN}").status == 401
    arguments = ["serve", "--store", store.location, "--port", "0"]
    result = CliRunner().invoke(app, arguments, env={"MELAFLOW_SERVE_TOKEN": "é" * 16})
    assert (result.exit_code, "ASCII" in result.stderr) == (1, True)


def test_a_champion_that_fails_to_load_is_retried_after_a_delay(
    store, tmp_path, monkeypatch, caplog
):
    copy = open_store(str(tmp_path))
    shutil.copytree(store.root / "runs", tmp_path / "runs")
    served = served_model.ServedModel(copy, None)
    assert (served.model.run_name, "no champion" in caplog.text) == ("new", True)
    promote_run(copy, "old")
    key = "runs/old/model/weights.safetensors"
    copy.write(key, b"")
    served.refresh_model()
    copy.write(key, store.read(key))
    served.refresh_model()
    assert (served.model.run_name, "damaged" in served.stale_cause) == ("new", True)
    monkeypatch.setattr(served_model, "RELOAD_DELAY_SECONDS", 0)
    served.refresh_model()
    assert (served.model.run_name, served.stale_cause) == ("old", "")


def test_only_the_health_checks_answer_without_the_token(server):
    paths = ["/v2", "/v2/models/melaflow", "/metrics", "/v2/health/live", "/v2/health/ready"]
    assert [server.send_request(path).status for path in paths] == [200] * 5
    wrong = {"Authorization": "Bearer wrong"}
    assert [server.send_request(path, **wrong).status for path in paths] == [401] * 3 + [200] * 2
    assert server.send_request(INFER, b"{}", **wrong).status == 401


def test_without_a_token_it_answers_only_on_loopback_under_a_loopback_name(store):
    arguments = ["serve", "--store", store.location, "--host", "192.0.2.1"]
    result = CliRunner().invoke(app, arguments, env={"MELAFLOW_SERVE_TOKEN": ""})
    assert (result.exit_code, "MELAFLOW_SERVE_TOKEN" in result.stderr) == (1, True)
    with start_server(store, "") as server:
        assert server.url.startswith("http://127.0.0.1:")
        assert server.send_request("/v2").status == 200
        assert server.send_request("/v2", Host="example.invalid").status == 400


def test_no_valid_request_is_lost_to_promotions_damage_or_invalid_requests(
    server, store, files, expected
):
    stop, served = Event(), []

    def send_valid_requests(index):
        while not stop.is_set():
            response = server.send_request(INFER, encode_files(files[index].read_bytes()))
            [probability], run = (
                read_outputs(response)["probability"],
                response.json()["model_version"],
            )
            assert probability == pytest.approx(expected[run]["probability"][index], abs=1e-5)
            served.append(run)

    def send_invalid_requests():
        while not stop.wait(0.2):
            assert server.send_request(INFER, encode_files(b"text")).status == 400
            declared = {"Content-Length": str(MAX_BODY_BYTES + 1), "Connection": "close"}
            assert server.send_request(INFER, b"{", **declared).status == 413

    def read_metric(name):
        text = server.send_request("/metrics").data.decode()
        return sum(
            map(float, re.findall(rf"^melaflow_{name}(?:{{.*}})? (.*)$", text, re.MULTILINE))
        )

    with ThreadPoolExecutor(7) as executor:
        futures = [executor.submit(send_valid_requests, index) for index in range(6)]
        futures.append(executor.submit(send_invalid_requests))
        try:
            for name in ("old", "new", "old"):
                promote_run(store, name)
                wait_until(lambda name=name: served[-1:] == [name])
            store.write("champion.json", b"{")
            wait_until(lambda: read_metric("model_stale") == 1)
            served_count = len(served)
            wait_until(lambda: len(served) > served_count)
        finally:
            stop.set()
            promote_run(store, "old")
        for future in futures:
            future.result()
    assert read_metric("batches_total") < len(served) <= read_metric("images_total")
