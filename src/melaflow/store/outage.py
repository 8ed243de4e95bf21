"""Waiting for a store's server, for callers that must outlast the connection's own retries."""

from collections.abc import Callable

from melaflow import events
from melaflow.store.interface import StoreUnavailable

OUTAGE_TIMEOUT_SECONDS = 300.0
_POLL_INTERVAL_SECONDS = 0.5


def retry_during_outage[T](operation: Callable[[], T]) -> T:
    """Call `operation` until it raises no StoreUnavailable, or OUTAGE_TIMEOUT_SECONDS pass."""
    import tenacity  # imported on use, since every command that reads the settings loads this

    def note_first_failure(state: tenacity.RetryCallState) -> None:
        if state.attempt_number == 1 and state.outcome:
            error = state.outcome.exception()
            events.emit_note(f"{error} Retrying for up to {OUTAGE_TIMEOUT_SECONDS:.0f} s.")

    return tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(StoreUnavailable),
        wait=tenacity.wait_fixed(_POLL_INTERVAL_SECONDS),
        stop=tenacity.stop_after_delay(OUTAGE_TIMEOUT_SECONDS),
        before_sleep=note_first_failure,
        reraise=True,
    )(operation)
