"""Converts standard cron to KFP's, which has seconds first and reads `0 3 * * *` as hourly."""

import re

from melaflow.errors import Refusal

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_DAYS = ("sun", "mon", "tue", "wed", "thu", "fri", "sat")
_FIELDS = (
    ("minute", 0, 59, ()),
    ("hour", 0, 23, ()),
    ("day of the month", 1, 31, ()),
    ("month", 1, 12, _MONTHS),
    ("day of the week", 0, 7, _DAYS),
)
_SHORTHANDS = {"@daily": "0 0 * * *", "@weekly": "0 0 * * 0", "@monthly": "0 0 1 * *"}
_ITEM = re.compile(r"(?:\*|(?P<first>\w+)(?:-(?P<last>\w+))?)(?:/(?P<step>[1-9]\d*))?", re.ASCII)


def convert_to_kfp_cron(cron: str) -> str:
    fields = _SHORTHANDS.get(cron, cron).lower().split()
    if len(fields) != len(_FIELDS):
        raise Refusal(
            f"{cron!r} is not five fields: minute, hour, day of the month, month and day of the "
            "week. '0 3 * * 1' is Mondays at 03:00."
        )
    *_, weekdays = (_parse_field(text, *spec) for text, spec in zip(fields, _FIELDS, strict=True))
    # KFP accepts Sunday only as 0.
    if 7 in weekdays and "7" in fields[-1]:
        fields[-1] = ",".join(map(str, sorted({day % 7 for day in weekdays})))
    return " ".join(["0", *fields])


def _parse_field(text: str, name: str, low: int, high: int, aliases: tuple[str, ...]) -> set[int]:
    numbers = {alias: low + index for index, alias in enumerate(aliases)}
    for number in range(low, high + 1):
        numbers |= {str(number): number, f"{number:02}": number}
    values: set[int] = set()
    for item in text.split(","):
        expanded = range(0)
        if parts := _ITEM.fullmatch(item):
            first = parts["first"] or str(low)
            last = parts["last"] or (first if item == first else str(high))
            if first in numbers and last in numbers:
                expanded = range(numbers[first], numbers[last] + 1, int(parts["step"] or 1))
        if not expanded:
            raise Refusal(f"{item!r} is not a valid cron {name}. Use {low} to {high}, or *.")
        values.update(expanded)
    return values
