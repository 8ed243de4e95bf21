"""The registry's two JSON records: a run's run.json, and the store's champion.json."""

from datetime import UTC, datetime
from typing import ClassVar, Literal

from pydantic import AwareDatetime, BaseModel, Field

from melaflow.records import Decision, Record
from melaflow.store.interface import MANIFEST_FILE, POINTER_FILE


class Manifest(Record):
    """A directory is a run only with this file. `files` holds the SHA-256 of every other one."""

    FILE: ClassVar[str] = MANIFEST_FILE

    job_id: str
    published: AwareDatetime
    decision: Decision | None
    files: dict[str, str]

    @property
    def verdict(self) -> str:
        """The gate's verdict, or "" if `promote` was off."""
        return self.decision.verdict if self.decision else ""


class Promotion(BaseModel):
    """One entry in the history of promotions."""

    run: str
    action: Literal["promoted", "held", "released"]
    reason: str
    time: AwareDatetime = Field(default_factory=lambda: datetime.now(UTC))


class ChampionPointer(Record):
    """While `held`, only `melaflow promote` changes the champion."""

    FILE: ClassVar[str] = POINTER_FILE

    run: str
    held: bool
    history: list[Promotion]
