"""What a page and the terminal say first: the answer, its evidence, and what to do next."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from melaflow.form import AdaptationSettings
from melaflow.settings import DataSettings, SplitSettings

Tone = Literal["bad", "warn", "good", "neutral"]
"""In order of urgency."""
DATA_SETTINGS = [*DataSettings.get_form_fields(), "split_by"]
"""The settings that say how to read a data set."""


@dataclass(frozen=True)
class Finding:
    text: str
    tone: Tone = "warn"


@dataclass(frozen=True)
class Step:
    text: str
    command: str = ""


@dataclass(frozen=True)
class Answer:
    headline: str
    tone: Tone
    reasons: list[str]
    findings: list[Finding] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)

    @property
    def sorted_findings(self) -> list[Finding]:
        return sorted(self.findings, key=lambda finding: get_args(Tone).index(finding.tone))


def format_command(store: str, *arguments: str) -> str:
    """A melaflow command on `store`, quoted for a POSIX shell."""
    return shlex.join(["melaflow", *arguments, "--store", store])


def format_adapt_command(store: str, run: str, settings: Mapping[str, Any]) -> str:
    """Adapts `run` to the data that `settings` describes, less the settings that adapt lacks."""
    fields = AdaptationSettings.get_form_fields()
    options = list_data_options({name: settings[name] for name in settings if name in fields})
    return format_command(store, "adapt", "--model", run, *options)


def list_data_options(settings: Mapping[str, Any]) -> list[str]:
    """The options with which another command reads the same data in the same way."""
    options = [part for source in settings["data"] for part in ("--data", source)]
    fields = DataSettings.model_fields | SplitSettings.model_fields
    for name in DATA_SETTINGS:
        value = settings.get(name, fields[name].default)
        if name != "data" and value != fields[name].default:
            options += ["-p", f"{name}={','.join(value) if isinstance(value, list) else value}"]
    return options
