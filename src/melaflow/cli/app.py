"""Registers the commands, and converts a Refusal to an error message and exit status 1.

Command modules import only typer and the standard library at the top, which keeps --help quick.
"""

import functools
from collections.abc import Callable
from typing import Annotated, Any

import typer

import melaflow
from melaflow import process_setup, resource_errors
from melaflow.cli import cluster, data, model, results, run, runs
from melaflow.cli.parsing import StrictCommand
from melaflow.errors import Refusal

app = typer.Typer(
    help="Train, evaluate and retrain melanoma classifiers. A research tool, not a medical device.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)


def register_command(command: Callable[..., None], name: str | None = None) -> None:
    """Add `command` to the program, with its events displayed on standard error."""

    @functools.wraps(command)
    def run_command(**arguments: Any) -> None:
        from melaflow.report.progress_display import create_console, display_events

        try:
            with display_events(), resource_errors.translate_resource_errors():
                command(**arguments)
        except Refusal as refusal:
            create_console(stderr=True).print(str(refusal), style="red")
            raise typer.Exit(1) from None

    app.command(name, cls=StrictCommand)(run_command)


def _print_version(requested: bool) -> None:
    if requested:
        typer.echo(f"melaflow {melaflow.__version__}")
        raise typer.Exit


_VERSION = typer.Option(
    "--version", callback=_print_version, is_eager=True, help="Show the version and exit."
)


@app.callback()
def _declare_global_options(version: Annotated[bool, _VERSION] = False) -> None:
    pass


# In the order of --help.
register_command(run.demo)
register_command(data.fetch)
register_command(data.inspect)
register_command(run.run)
register_command(run.adapt)
register_command(model.predict)
register_command(model.serve)
register_command(model.export)
register_command(results.compare)
register_command(results.evaluate)
register_command(run.ablate)
register_command(run.compile_, "compile")
register_command(runs.runs)
register_command(runs.promote)
register_command(runs.prune)
register_command(runs.push)
register_command(cluster.submit)
register_command(cluster.schedule)
register_command(cluster.doctor)


def main() -> None:
    process_setup.tune_process()
    app()
