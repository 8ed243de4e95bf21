"""Progress and log events. Without a listener they are dropped, so the Python API is silent."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Literal

_UPDATE_INTERVAL_SECONDS = 0.25


@dataclass(frozen=True)
class Event:
    """`done` and `total` are the counts of a progress event. `total` is None if unknown."""

    kind: Literal["started", "progress", "note", "refused", "finished"]
    text: str
    done: int = 0
    total: int | None = None


_listeners: list[Callable[[Event], None]] = []
_inside_progress = ContextVar("inside_progress", default=False)


@contextmanager
def add_listener(listener: Callable[[Event], None]) -> Iterator[None]:
    """Send the events of the block to `listener`."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.pop()


def emit_event(event: Event) -> None:
    if _listeners:
        _listeners[-1](event)


def emit_note(text: str) -> None:
    """Emit a one-line message for the user."""
    emit_event(Event("note", text))


@contextmanager
def track_progress(text: str, total: int | None, done: int = 0) -> Iterator[Callable[[int], None]]:
    """Yield `advance(count)`, cheap enough to call for every image or batch.

    A block nested in another `track_progress` block emits nothing.
    """
    if _inside_progress.get():
        yield lambda _: None
        return
    reported_at = time.monotonic()

    def advance(count: int) -> None:
        nonlocal done, reported_at
        done += count
        if time.monotonic() - reported_at >= _UPDATE_INTERVAL_SECONDS:
            reported_at = time.monotonic()
            emit_event(Event("progress", text, done, total))

    emit_event(Event("progress", text, done, total))
    _inside_progress.set(True)
    try:
        yield advance
    finally:
        _inside_progress.set(False)
    emit_event(Event("progress", text, done, done))
