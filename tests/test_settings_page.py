"""docs/settings.md ends with tables made from the code. Running this file rewrites them."""

import json
from pathlib import Path

from melaflow.form import AblationSettings, AdaptationSettings, Settings
from melaflow.pipelines.presets import PRESETS, resolve_settings

PAGE = Path(__file__).resolve().parents[1] / "docs" / "settings.md"
MARKER = "<!-- `python tests/test_settings_page.py` writes the rest of this page. -->\n"


def format_value(value):
    """In the syntax of -p."""
    if isinstance(value, list) and not any(isinstance(item, dict) for item in value):
        return ",".join(map(format_value, value))
    return value if isinstance(value, str) else json.dumps(value)


def render_table(*rows):
    header, *body = rows
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *body])


def render_fields(fields):
    rows = [
        [
            f"`{name}`",
            f"`{text}`" if (text := format_value(field.default)) else "",
            field.description,
        ]
        for name, field in fields.items()
    ]
    return render_table(["Setting", "Default", "Meaning"], *rows)


def format_changes(preset):
    values = resolve_settings(preset, []).model_dump(exclude_defaults=True)
    return " ".join(f"`{name}={format_value(value)}`" for name, value in values.items()) or "None"


def render_other_form(fields):
    shared = [f"`{name}`" for name in fields if name in Settings.get_form_fields()]
    own = {name: f for name, f in fields.items() if name not in Settings.get_form_fields()}
    return f"{render_fields(own)}\nIt also takes {', '.join(shared)}.\n"


def render_page():
    fields, parameters = Settings.get_form_fields(), Settings.get_parameter_fields()
    return "\n".join(
        [
            PAGE.read_text(encoding="utf-8").partition(MARKER)[0] + MARKER,
            render_table(
                ["Preset", "Changes"], *([f"`{name}`", format_changes(name)] for name in PRESETS)
            ),
            "## Fields of the run form\n",
            render_fields({n: field for n, field in fields.items() if n in parameters}),
            "## Other settings\n",
            render_fields({n: field for n, field in fields.items() if n not in parameters}),
            "## The form of adapt\n",
            render_other_form(AdaptationSettings.get_form_fields()),
            "## The ablation's form\n",
            render_other_form(AblationSettings.get_form_fields()),
        ]
    )


def test_the_page_agrees_with_the_settings_and_presets():
    page = PAGE.read_text(encoding="utf-8")
    assert page == render_page(), "Run `python tests/test_settings_page.py`."


if __name__ == "__main__":
    PAGE.write_text(render_page(), encoding="utf-8")
