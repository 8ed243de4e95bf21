"""The renewal and the takeover of a bucket's lock."""

import threading
import time

import pytest

from melaflow.errors import Refusal
from melaflow.store import lease, open_store


def test_a_working_holder_keeps_the_lock_past_one_lease(minio, monkeypatch):
    monkeypatch.setattr(lease, "LEASE_SECONDS", 2)
    store, order = open_store(minio.bucket()), []

    def wait_for_lock():
        with store.lock():
            order.append("waiter")

    waiter = threading.Thread(target=wait_for_lock)
    with store.lock():
        waiter.start()
        time.sleep(3.5)
        order.append("holder")
    waiter.join()
    assert order == ["holder", "waiter"]


def test_a_stalled_holder_writes_nothing_after_a_takeover(minio, monkeypatch, tmp_path):
    store = open_store(minio.bucket())
    for name in ("stalled", "successor"):
        (tmp_path / name).write_text(name)
    monkeypatch.setattr(lease, "LEASE_SECONDS", 0.5)
    monkeypatch.setattr(lease.Lease, "_renew_until_released", lambda self: None)
    with store.lock() as stalled:
        with store.lock() as successor:
            successor.add_directory("runs/a", {"marker": tmp_path / "successor"}, marker="marker")
        with pytest.raises(Refusal, match="took over"):
            stalled.add_directory("runs/a", {"marker": tmp_path / "stalled"}, marker="marker")
    assert store.read("runs/a/marker") == b"successor"
