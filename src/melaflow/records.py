"""Stored JSON records: their base classes, their format migrations, and those that layers share."""

import json
from collections.abc import Callable
from typing import Any, Literal, Self

from pydantic import BaseModel, ValidationInfo, model_serializer, model_validator

from melaflow.errors import Refusal

MIGRATIONS: dict[str, list[Callable[[dict[str, Any]], dict[str, Any]]]] = {}
"""By class name, the functions that convert a record's JSON from format 1 to 2, 2 to 3, and so on.
Appending one increments that record's `format_version`. A new optional key needs none."""


class UnreadableRecord(Refusal):
    """A run or a record is damaged, or comes from a later release."""


class NewerFormat(UnreadableRecord):
    """A record is intact, but its `format_version` is above the one that this release writes."""


class JsonModel(BaseModel):
    """A JSON object. A field that was never set, and defaults to None, has no key in it."""

    @model_serializer(mode="wrap")
    def _omit_unset_keys(self, serialize: Callable[[Self], dict[str, Any]]) -> Any:
        items, assigned = serialize(self).items(), self.model_fields_set
        return {key: value for key, value in items if value is not None or key in assigned}

    @classmethod
    def from_bytes(cls, content: bytes, location: str) -> Self:
        """Raises UnreadableRecord, whose message names the file by `location`."""
        try:
            return cls.model_validate(json.loads(content), context={"location": location})
        except (ValueError, KeyError, TypeError):
            raise UnreadableRecord(f"{location} is damaged. Restore it from a backup.") from None

    def to_bytes(self) -> bytes:
        return f"{json.dumps(self.model_dump(mode='json'), indent=2, allow_nan=False)}\n".encode()


class Record(JsonModel):
    """A JSON file with a format version. Older formats are migrated, and newer ones refused."""

    format_version: int = 1

    @model_validator(mode="before")
    @classmethod
    def _migrate_format(cls, values: Any, info: ValidationInfo) -> Any:
        if not isinstance(values, dict):
            return values
        migrations = MIGRATIONS.get(cls.__name__, [])
        current = len(migrations) + 1
        if not info.context:  # Constructed by code, not read from a file.
            return {"format_version": current} | values
        if not isinstance(stored := values.get("format_version"), int):
            raise ValueError("format_version must be an integer")
        if stored > current:
            raise NewerFormat(
                f"{info.context['location']} has format {stored}, and this melaflow reads up to "
                f"{current}. Upgrade melaflow."
            )
        for migrate in migrations[stored - 1 :]:
            values = migrate(values)
        return values | {"format_version": current}


class RunParameters(JsonModel):
    """parameters.json."""

    settings: dict[str, Any]
    """The values of the run form. Their names depend on the release that wrote them."""
    data_fingerprint: str
    anchor: str
    """The digest of the champion's split that the run kept, or ""."""
    versions: dict[str, str]
    step_seconds: dict[str, float]
    parent: str | None = None
    """The run from which `adapt` made this one. `anchor` is then that run's split."""


class AucFigures(JsonModel):
    """The challenger against the champion on one source. `interval` is that of `difference`."""

    challenger_auc: float
    champion_auc: float
    difference: float
    interval: tuple[float, float]
    groups: int


class Decision(JsonModel):
    """The gate's verdict, with the aggregate figures that it had computed by then."""

    verdict: Literal["promoted", "rejected", "inconclusive", "held"]
    reason: str
    champion: str | None = None
    source: str | None = None
    auc: float | None = None
    sensitivity: float | None = None
    specificity: float | None = None
    images: int | None = None
    left_out_as_seen: int | None = None
    # The fields of AucFigures, for all sources together.
    challenger_auc: float | None = None
    champion_auc: float | None = None
    difference: float | None = None
    interval: tuple[float, float] | None = None
    groups: int | None = None
    by_source: dict[str, AucFigures] | None = None
