"""A bucket's lock: a lease object that its holder renews, and that others acquire once it expires.

Every change is a compare-and-swap, so a stalled holder detects a takeover at its next renewal.
"""

import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import Self

from melaflow import events
from melaflow.errors import Refusal
from melaflow.store.interface import PRIVATE, Store

LEASE_SECONDS = 30.0

_KEY = f"{PRIVATE}/lock"
_FREE = b"free"


class Lease:
    """Holds the lock in a `with` block. `get_age_seconds(key)` uses the server's clock."""

    def __init__(self, store: Store, get_age_seconds: Callable[[str], float]) -> None:
        self._store, self._get_age_seconds = store, get_age_seconds
        self._holder_id = uuid.uuid4().hex.encode()
        self._mutex, self._released = threading.Lock(), threading.Event()

    def __enter__(self) -> Self:
        if not self._try_acquire():
            events.emit_note(f"Waiting for another writer of {self._store.location}.")
            while not self._try_acquire():
                time.sleep(LEASE_SECONDS / 60)
        threading.Thread(target=self._renew_until_released, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._released.set()
        with self._mutex, suppress(Refusal):  # if the server is unreachable, the lease expires
            content, version = self._read_lease()
            if content.startswith(self._holder_id):
                self._store.compare_and_swap(_KEY, _FREE, version)

    def renew(self) -> None:
        """Raises Refusal if the lock has been lost."""
        with self._mutex:
            content, version = self._read_lease()
            if not (content.startswith(self._holder_id) and self._write_lease(version)):
                raise Refusal(
                    f"Another writer took over {self._store.location} while this one was stalled. "
                    "Run the command again."
                )

    def _renew_until_released(self) -> None:
        while not self._released.wait(LEASE_SECONDS / 6):
            with suppress(Refusal):  # raised again when the holder renews before its next write
                self.renew()

    def _try_acquire(self) -> bool:
        content, version = self._read_lease()
        is_available = content == _FREE or self._get_age_seconds(_KEY) > LEASE_SECONDS
        return is_available and self._write_lease(version)

    def _read_lease(self) -> tuple[bytes, str | None]:
        try:
            return self._store.read_versioned(_KEY)
        except KeyError:
            return _FREE, None

    def _write_lease(self, version: str | None) -> bool:
        """Whether this holder owns the lease now. Reading back covers a lost response."""
        self._store.compare_and_swap(_KEY, self._holder_id + uuid.uuid4().hex.encode(), version)
        return self._read_lease()[0].startswith(self._holder_id)
