import pytest
from typer.testing import CliRunner

from melaflow.cli.app import app
from melaflow.records import Decision
from melaflow.report import page, progress_display, terminal
from melaflow.report.escaping import escape_line, escape_text
from melaflow.report.spreadsheet import escape_formula
from melaflow.report.tables import Table, escape_markdown

UNSAFE_CHARACTERS = "\x1b\x07\x7f\x9b\u202e\u2066\u200f\u2028\udce9"
NAME = f"first{UNSAFE_CHARACTERS}last"


def capture_console(renderable):
    console = progress_display.create_console()
    with console.capture() as capture:
        console.print(renderable)
    return capture.get()


def render_page(name):
    template = '{% extends "base.html" %}{% block content %}{{ name }}{% endblock %}'
    return page.render_template(page._templates.from_string(template), name=name)


RENDERERS = {
    "console": capture_console,
    "terminal table": lambda name: capture_console(terminal.render_table(Table([name], [[name]]))),
    "csv": escape_formula,
    "json": lambda name: Decision(verdict="held", reason=name).to_bytes().decode(),
    "markdown": escape_markdown,
    "markdown table": lambda name: Table([name], [[name]]).to_markdown(),
    "html": render_page,
    "usage error": lambda name: CliRunner().invoke(app, ["runs", name]).stderr,
}


@pytest.mark.parametrize("renderer", RENDERERS)
def test_no_output_contains_a_control_or_bidirectional_character(renderer):
    output = RENDERERS[renderer](NAME)
    assert not set(output) & set(UNSAFE_CHARACTERS)
    assert "u202e" in output


def test_a_name_cannot_add_a_line_to_a_table_or_csv():
    assert escape_formula("a\r\nb") == "a\\x0d\\x0ab"
    assert "a\\x0ab" in capture_console(terminal.render_table(Table(["Source"], [["a\nb"]])))


def test_ordinary_text_in_any_script_is_unchanged():
    text = "Hospital Clínic, 皮膚科, מרפאה, می\u200cشود"
    assert escape_line(text) == text
    assert escape_text(f"{text}\n\t") == f"{text}\n\t"
