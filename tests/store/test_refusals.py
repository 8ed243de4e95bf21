"""The errors of an unusable store name the cause, and never the secret key."""

import socket
import threading
import traceback

import pytest

from melaflow.errors import Refusal
from melaflow.store import StoreUnavailable, connection, open_store
from tests.minio_server import find_free_port

OPERATIONS = [
    lambda store: store.read("key"),
    lambda store: store.exists("key"),
    lambda store: store.list(),
    lambda store: store.write("key", b"content"),
    lambda store: store.create("key", b"content"),
    lambda store: store.check_writable(),
]


@pytest.fixture
def set_endpoint(monkeypatch):
    """Set MINIO_ENDPOINT, with a short timeout and no retries."""
    monkeypatch.setattr(connection, "READ_TIMEOUT_SECONDS", 0.1)
    monkeypatch.setattr(connection, "RETRY_SECONDS", 0)
    monkeypatch.setenv("MINIO_ACCESS_KEY", "someone")
    monkeypatch.setenv("MINIO_SECRET_KEY", "test-secret")
    return lambda endpoint: monkeypatch.setenv("MINIO_ENDPOINT", endpoint)


def format_refusal(operation, location):
    """All that a traceback of the refusal would show."""
    with pytest.raises(Refusal) as caught:
        operation(open_store(location))
    return "".join(traceback.format_exception(caught.value, limit=0))


@pytest.mark.parametrize("variable", ["MINIO_ACCESS_KEY", "MINIO_SECRET_KEY"])
def test_wrong_credentials_name_the_endpoint_and_not_the_secret(minio, monkeypatch, variable):
    bucket = minio.bucket()
    monkeypatch.setenv(variable, "test-secret")
    for operation in OPERATIONS:
        message = format_refusal(operation, bucket)
        assert minio.endpoint in message and variable in message
        assert "test-secret" not in message and minio.secret_key not in message


def test_a_missing_bucket_is_not_treated_as_empty(minio):
    for operation in OPERATIONS:
        assert "Create the bucket" in format_refusal(operation, "s3://misspelt/store")


def test_tls_is_the_default(minio, monkeypatch):
    bucket = minio.bucket()
    monkeypatch.setenv("MINIO_ENDPOINT", minio.address)
    assert "start MINIO_ENDPOINT with http://" in format_refusal(OPERATIONS[0], bucket)


@pytest.mark.parametrize("listening", [True, False], ids=["unresponsive", "down"])
def test_a_timeout_names_the_endpoint(set_endpoint, listening):
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if listening:
            server.listen()
        endpoint = f"http://127.0.0.1:{server.getsockname()[1]}"
        set_endpoint(endpoint)
        message = format_refusal(OPERATIONS[0], "s3://bucket")
    assert f"{endpoint} isn't answering" in message and "test-secret" not in message


def test_a_tls_connection_that_the_server_closes_counts_as_an_outage(set_endpoint, monkeypatch):
    def close_during_handshake():
        with server.accept()[0] as client:
            client.shutdown(socket.SHUT_WR)
            while client.recv(4096):
                pass

    monkeypatch.setattr(connection, "READ_TIMEOUT_SECONDS", 10)
    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=close_during_handshake, daemon=True).start()
        set_endpoint(f"127.0.0.1:{server.getsockname()[1]}")
        with pytest.raises(StoreUnavailable):
            open_store("s3://bucket").read("key")


def test_a_password_in_the_endpoint_is_not_printed(set_endpoint):
    set_endpoint(f"http://someone:test-secret@127.0.0.1:{find_free_port()}")
    message = format_refusal(OPERATIONS[0], "s3://bucket")
    assert "HOST:PORT" in message and "test-secret" not in message


def test_there_is_no_default_server():
    assert "set MINIO_ENDPOINT" in format_refusal(OPERATIONS[0], "s3://bucket")


@pytest.mark.parametrize("location", ["", "minio://bucket/store", "gs://bucket"])
def test_an_unsupported_uri_is_not_treated_as_a_directory(location):
    assert "s3://bucket/prefix" in format_refusal(OPERATIONS[0], location)


@pytest.mark.parametrize("location", ["s3://", "s3://a b/store"])
def test_a_malformed_bucket_name_is_refused(minio, location):
    assert "not a valid S3 URI" in format_refusal(OPERATIONS[0], location)


def test_a_key_outside_the_root_directory_is_refused(tmp_path):
    assert "outside" in format_refusal(
        lambda store: store.write("../x", b""), str(tmp_path / "store")
    )
    assert not list(tmp_path.iterdir())


def test_a_file_in_place_of_the_directory_is_refused(tmp_path):
    (tmp_path / "file").touch()
    assert "not a writable directory" in format_refusal(
        OPERATIONS[-1], str(tmp_path / "file" / "store")
    )


def test_an_object_that_is_replaced_during_a_read_is_refused(minio):
    store = open_store(minio.bucket())
    store.write("data.zip", b"a" * 600_000)
    file = store.open("data.zip")
    assert file.read(1) == b"a"
    store.write("data.zip", b"b" * 600_000)
    with pytest.raises(Refusal, match="changed while"):
        file.read()
