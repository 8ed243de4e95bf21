"""Commands that compare and evaluate published runs."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import melaflow
from melaflow import events, parallel
from melaflow.cli import options
from melaflow.cli.outputs import HTML_PAGE, SCORES_CSV, Output
from melaflow.errors import Refusal

if TYPE_CHECKING:
    from rich.console import RenderableType

PagePath = Annotated[
    Path | None,
    typer.Option(
        "--out", "--html", metavar="FILE", dir_okay=False, help="Also write an HTML page here."
    ),
]


def compare(
    names: Annotated[list[str], typer.Argument(metavar="RUN RUN...", show_default=False)],
    data: options.Data = None,
    store: options.Store = options.DEFAULT_STORE,
    overrides: options.Overrides = None,
    as_json: options.Json = False,
    out: PagePath = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Say which run to use and why, from their test images or from your own with --data."""
    if data:
        parallel.limit_thread_pools()
    from melaflow.report import terminal

    page = Output(out, HTML_PAGE, overwrite) if out else None
    result = melaflow.compare(*names, store=store, **_collect_data_settings(data, overrides))
    if as_json:
        typer.echo(result.summary.to_bytes(), nl=False)
    else:
        _print_text(terminal.render_comparison(result.report))
    if page:
        page.write(result.to_html())
        events.emit_note(f"Wrote {out}")
    elif not as_json:
        events.emit_note("Add --out FILE for a page with photographs, curves and longer lists.")


def evaluate(
    data: options.Data = None,
    model: options.Model = None,
    store: options.Store = options.DEFAULT_STORE,
    overrides: options.Overrides = None,
    as_json: options.Json = False,
    out: PagePath = None,
    scores: Annotated[
        Path | None,
        typer.Option(metavar="FILE", dir_okay=False, help="Also write each image's score as CSV."),
    ] = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Say whether a model meets its target on other labelled data, less what it has seen."""
    parallel.limit_thread_pools()
    from melaflow.report import spreadsheet, terminal

    if out and scores and out.resolve() == scores.resolve():
        raise Refusal("--out and --scores must name different files.")
    page = Output(out, HTML_PAGE, overwrite) if out else None
    table = Output(scores, SCORES_CSV, overwrite) if scores else None
    values: dict[str, Any] = {"data": None} | _collect_data_settings(data, overrides)
    result = melaflow.evaluate(model=model, store=store, **values)
    if as_json:
        typer.echo(result.metrics.to_bytes(), nl=False)
    else:
        _print_text(terminal.render_evaluation(result.metrics, result.answer))
    if page:
        page.write(result.to_html())
        events.emit_note(f"Wrote {out}")
    if table:
        table.write(spreadsheet.format_csv(result.scores))
        events.emit_note(f"Wrote {scores}")


def _collect_data_settings(data: list[str] | None, overrides: list[str] | None) -> dict[str, Any]:
    from melaflow.report.answer import DATA_SETTINGS

    allowed = [name for name in DATA_SETTINGS if name != "data"]
    return ({"data": data} if data else {}) | options.parse_allowed_overrides(overrides, allowed)


def _print_text(text: "RenderableType") -> None:
    from melaflow.report.progress_display import create_console

    create_console().print(text, soft_wrap=False, crop=False)
