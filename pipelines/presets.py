"""From a preset, a command's options and its -p values to one set of settings."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic.fields import FieldInfo

from melaflow.errors import Refusal, suggest_nearest_name
from melaflow.form import Settings

PRESETS = {file.stem: file for file in sorted(Path(__file__).with_suffix("").glob("*.yaml"))}


def resolve_settings(
    preset: str | None,
    overrides: Sequence[str] | None,
    settings_class: type[Settings] = Settings,
    /,
    **options: Any,
) -> Settings:
    """The preset, then the `options` that are not None, then each NAME=VALUE of `overrides`."""
    fields = settings_class.get_form_fields()
    # A preset also serves the other pipelines, whose forms lack some of its settings.
    unused = Settings.get_form_fields().keys() - fields.keys()
    values = _read_preset(preset or "full")
    values = {name: value for name, value in values.items() if name not in unused}
    values |= {name: value for name, value in options.items() if value is not None}
    values |= parse_overrides(overrides, settings_class)
    for name in values.keys() & unused:
        raise Refusal(f"This pipeline doesn't use the setting {name}.")
    return settings_class.parse(values)


def parse_overrides(
    overrides: Sequence[str] | None, settings_class: type[Settings]
) -> dict[str, Any]:
    fields = settings_class.get_form_fields()
    return dict(_parse_override(override, fields) for override in overrides or [])


def _read_preset(preset: str) -> dict[str, Any]:
    file = PRESETS.get(preset) or Path(preset).expanduser()
    if not file.is_file():
        raise Refusal(f"No preset or file {preset!r}. {suggest_nearest_name(preset, PRESETS)}")
    values = _load_yaml(file.read_bytes(), str(file)) or {}
    if not isinstance(values, dict):
        raise Refusal(f"{file} must hold one `name: value` for each setting that it changes.")
    return values


def _parse_override(override: str, fields: dict[str, FieldInfo]) -> tuple[str, Any]:
    name, equals, text = (part.strip() for part in override.partition("="))
    if not equals:
        raise Refusal(f"-p {override!r} has no value. Write it as NAME=VALUE.")
    if name not in fields:
        raise Refusal(f"No setting {name!r}. {suggest_nearest_name(name, fields)}")
    if name in ("node_selector", "tolerations"):
        return name, _load_yaml(text, name)
    if isinstance(fields[name].default, list):
        return name, [item.strip() for item in text.split(",") if item.strip()]
    return name, text


def _load_yaml(text: str | bytes, origin: str) -> Any:
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise Refusal(f"{origin} is neither YAML nor JSON: {error}") from None
