"""Training while the MinIO that holds its checkpoints and weights is stopped."""

import itertools
import time

import pytest
import torch

from melaflow import Refusal, events
from melaflow.store import StoreUnavailable, connection, open_cache_store, open_store, outage
from melaflow.training import weights
from tests.training.test_loop import (
    compute_cross_entropy,
    interrupt_in_epoch_4,
    train_tiny_network,
)

pytestmark = pytest.mark.slow

STEPS_PER_EPOCH = 5


@pytest.fixture
def server(minio, monkeypatch):
    """Holds the cache. Without the connection's retries, every outage outlasts them."""
    monkeypatch.setenv("MELAFLOW_CACHE", minio.bucket())
    monkeypatch.setattr(connection, "RETRY_SECONDS", 0)
    yield minio
    if not minio.is_running():
        minio.start()


def start_on_first_note(server, notes):
    """A context that collects notes in `notes`, and ends the outage once it is reported."""

    def handle_event(event):
        if event.kind == "note":
            notes.append(event.text)
            if len(notes) == 1:
                server.start()

    return events.add_listener(handle_event)


def test_training_continues_and_writes_the_next_checkpoint(server):
    expected = train_tiny_network()
    open_cache_store().delete_directory("checkpoints")
    step_indexes, notes = itertools.count(), []

    def stop_server_in_epoch_2(outputs, classes):
        if next(step_indexes) == STEPS_PER_EPOCH:
            server.kill()
        return compute_cross_entropy(outputs, classes)

    with start_on_first_note(server, notes):
        result = train_tiny_network(stop_server_in_epoch_2)
    torch.testing.assert_close(result, expected, rtol=0, atol=0)
    (note,) = notes
    assert note.startswith(f"Skipped the checkpoint of epoch 2. MinIO at {server.endpoint}")
    # Without an objective, only the final checkpoint can give this result.
    torch.testing.assert_close(train_tiny_network(objective=None), expected, rtol=0, atol=0)


def test_a_resumed_step_waits_for_its_checkpoint(server):
    interrupt_in_epoch_4()
    server.kill()
    notes = []
    with start_on_first_note(server, notes):
        train_tiny_network()
    assert notes[0].endswith("Retrying for up to 300 s.")
    assert notes[1:] == ["tiny resumes after epoch 3 of 6."]


def test_a_training_step_waits_for_its_weights(server, tmp_path, monkeypatch):
    monkeypatch.setenv("MELAFLOW_CACHE", str(tmp_path))
    bucket = server.bucket()
    open_store(bucket).write("resnet18.safetensors", b"content")
    server.kill()
    with start_on_first_note(server, []):
        assert weights.locate_weights("resnet18", bucket).read_bytes() == b"content"


def test_an_outage_does_not_hide_a_nan_loss_and_no_wait_is_unbounded(server, monkeypatch):
    def stop_server_and_return_nan(outputs, classes):
        server.kill()
        return compute_cross_entropy(outputs, classes) * torch.nan

    with pytest.raises(Refusal, match="turned NaN"):
        train_tiny_network(stop_server_and_return_nan)

    start_time = time.monotonic()
    with pytest.raises(StoreUnavailable):  # The check step doesn't wait.
        weights.verify_weights(["resnet18"], "s3://weights")
    monkeypatch.setattr(outage, "OUTAGE_TIMEOUT_SECONDS", 0.1)
    with pytest.raises(StoreUnavailable):
        train_tiny_network()
    assert time.monotonic() - start_time < 60


def test_a_permanent_failure_of_a_checkpoint_write_ends_training(server):
    def remove_bucket(outputs, classes):
        name = open_cache_store().location.removeprefix("s3://")
        if server.client.bucket_exists(name):
            server.client.remove_bucket(name)
        return compute_cross_entropy(outputs, classes)

    with pytest.raises(Refusal, match="NoSuchBucket"):
        train_tiny_network(remove_bucket)
