"""Commands for data sets: inspect and fetch."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from melaflow.cli import options
from melaflow.errors import Refusal
from melaflow.sources.layouts import format_downloads


def inspect(
    sources: Annotated[
        list[str], typer.Argument(metavar="SOURCE...", help="Directories, zips or s3:// prefixes.")
    ],
    preset: options.Preset = None,
    overrides: options.Overrides = None,
    as_json: options.Json = False,
) -> None:
    """Show how a data set is parsed, and which files are left out."""
    from melaflow.dataset.ingest import inspect_listing
    from melaflow.dataset.quotas import check_group_counts, check_grouped
    from melaflow.form import Settings
    from melaflow.pipelines import presets
    from melaflow.report.data_summary import format_data_summary
    from melaflow.report.progress_display import create_console
    from melaflow.sources.listing import scan_sources

    settings = presets.resolve_settings(preset, overrides, Settings, data=sources)
    listing = scan_sources(settings)
    check_grouped(listing.summary, settings)
    summary = inspect_listing(listing, settings)
    total, melanomas = summary.groups, summary.melanoma_groups
    if settings.split_by == "image":
        total, melanomas = summary.images, summary.melanomas
    try:
        check_group_counts(melanomas, total - melanomas, settings)
    except Refusal as error:
        summary.notes.append(f"Enough to evaluate on, but not to train on. {error}")
    if as_json:
        print(summary.to_bytes().decode(), end="")
    else:
        text = format_data_summary(summary, listing.ignored_columns)
        create_console().print(text)


def fetch(
    name: Annotated[str, typer.Argument(metavar="NAME", help=f"One of {format_downloads()}.")],
    out: Annotated[
        Path | None, typer.Option(metavar="DIRECTORY", help="The output directory. Default: NAME.")
    ] = None,
    mirror: Annotated[
        str | None,
        typer.Option(
            envvar="MELAFLOW_MIRROR", metavar="URL", help="A server with the ISIC YEAR/FILE paths."
        ),
    ] = None,
) -> None:
    """Download an official ISIC data set. Run it again to resume."""
    from melaflow.report.progress_display import create_console
    from melaflow.sources import fetch

    directory = out or Path(name)
    layout = fetch.fetch_release(name, directory, mirror or fetch.ORIGIN)
    command = f"melaflow run {layout.run_option}{shlex.quote(str(directory))}"
    create_console().print(f"Downloaded. To use it: {command}")
