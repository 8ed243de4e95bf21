"""The user-facing exceptions."""

import difflib
from collections.abc import Iterable


class Refusal(Exception):
    """An error whose message names the cause and the remedy, and is printed without a traceback."""


def suggest_nearest_name(name: str, valid: Iterable[str]) -> str:
    """A sentence that suggests the closest match of `name` in `valid`."""
    nearest = difflib.get_close_matches(name, list(valid), n=1, cutoff=0)
    return f"Did you mean {nearest[0]!r}?" if nearest else ""


class UnreadableFile(Refusal):
    """One file can't be used. The message is the reason, without the file's name."""
