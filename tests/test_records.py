import json

import pytest

from melaflow import records
from melaflow.model.description import ModelDescription, ModelSummary
from melaflow.records import Decision, JsonModel, NewerFormat, Record, UnreadableRecord


class Timing(Record):
    seconds: float


@pytest.fixture
def register_migrations(monkeypatch):
    """Format 1 has hours, format 2 minutes, and format 3 seconds."""
    migrations = [
        lambda values: {"minutes": 60 * values["hours"]},
        lambda values: {"seconds": 60 * values["minutes"]},
    ]
    monkeypatch.setitem(records.MIGRATIONS, "Timing", migrations)


@pytest.mark.parametrize(
    "stored",
    [
        {"format_version": 1, "hours": 2},
        {"format_version": 2, "minutes": 120},
        {"format_version": 3, "seconds": 7200},
    ],
)
def test_registered_migrations_are_applied_from_the_stored_version(register_migrations, stored):
    timing = Timing.from_bytes(json.dumps(stored).encode(), "timing.json")
    assert json.loads(timing.to_bytes()) == {"format_version": 3, "seconds": 7200}
    assert timing == Timing(seconds=7200)


def test_a_newer_format_is_refused_before_validation(register_migrations):
    with pytest.raises(NewerFormat, match=r"timing\.json has format 4.*up to 3\. Upgrade"):
        Timing.from_bytes(b'{"format_version": 4}', "timing.json")


@pytest.mark.parametrize(
    "content",
    [b"", b"\xff", b"[]", b'{"seconds": 1}', b'{"format_version": 1}', b'{"format_version": "1"}'],
)
def test_invalid_content_is_reported_as_damaged(content):
    with pytest.raises(UnreadableRecord, match=r"timing\.json is damaged"):
        Timing.from_bytes(content, "timing.json")


def test_an_absent_key_stays_absent_and_a_null_stays_null():
    values = {"verdict": "inconclusive", "reason": "Too few groups.", "champion": None}
    assert json.loads(Decision.model_validate(values).to_bytes()) == values


def test_a_description_in_a_summary_field_is_written_as_a_summary():
    class Report(JsonModel):
        model: ModelSummary

    summary = {
        "calibrated": False,
        "target_sensitivity": 0.9,
        "deciding_source": "",
        "blend_weights": {"covd": 1.0},
        "pseudo_masks": False,
        "synthetic": True,
    }
    description = ModelDescription(**summary, image_size=32, thresholds={}, members=[])
    assert json.loads(Report(model=description).to_bytes()) == {"model": summary}
