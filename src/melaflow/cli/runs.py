"""The commands that maintain a store: runs, promote, prune and push."""

from typing import Annotated

import typer

from melaflow.cli import options
from melaflow.errors import Refusal


def runs(store: options.Store = options.DEFAULT_STORE, as_json: options.Json = False) -> None:
    """List a store's runs, oldest first, and its champion."""
    from melaflow.registry.overview import build_overview
    from melaflow.report.terminal import render_table
    from melaflow.store import open_store

    opened = open_store(store)
    overview = build_overview(opened)
    if as_json:
        print(overview.to_bytes().decode(), end="")
        return
    if overview.runs:
        table = render_table(overview.build_table())
        table.columns[0].no_wrap = True  # so that a name can be copied
        _print_output(table)
        _print_output("Each run has its own test images; `melaflow compare` pairs their figures.")
    elif not overview.damage:
        _print_output(f"No runs in {opened.location}. Make one with `melaflow run`.")
    if overview.damage:
        _print_output(overview.damage.message, style="red")


def promote(
    run: Annotated[str | None, typer.Argument(metavar="RUN", help="The new champion.")] = None,
    release: Annotated[
        bool, typer.Option("--release", help="End the hold, so that a better run can take over.")
    ] = False,
    store: options.Store = options.DEFAULT_STORE,
) -> None:
    """Make a run the champion, and hold it there until released."""
    from melaflow.registry import promotion
    from melaflow.store import open_store

    if not run and not release:
        raise Refusal("Name the run to promote, or give --release. `melaflow runs` lists them.")
    opened = open_store(store)
    if run:
        promotion.promote_run(opened, run)
    if release:
        _print_output(f"{promotion.release_hold(opened)} is the champion until a run beats it.")
    else:
        _print_output(f"{run} is the champion, held until `melaflow promote --release`.")


def prune(
    keep: Annotated[
        int, typer.Option(min=0, help="Latest runs to keep. Champions, past and present, stay too.")
    ] = 10,
    cache_days: Annotated[
        int, typer.Option(min=0, help="Keep the cache entries that were used within these days.")
    ] = 14,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List without deleting.")] = False,
    store: options.Store = options.DEFAULT_STORE,
) -> None:
    """Delete old runs and unused cache entries, never a champion."""
    from rich.filesize import decimal

    from melaflow.registry.cache import prune_caches
    from melaflow.registry.prune import prune_runs
    from melaflow.registry.runs import verify_champion
    from melaflow.report.formatting import format_count
    from melaflow.store import open_store

    opened = open_store(store)
    verify_champion(opened)  # before any cache entry is deleted
    verb = "Would delete" if dry_run else "Deleted"
    # First, since on a full disk this makes room for the store's lock.
    entries = prune_caches(cache_days, dry_run=dry_run)
    amount = format_count(len(entries), "cache entry", "cache entries")
    _print_output(f"{verb} {amount} ({decimal(sum(entries.values()))}).")
    sizes = prune_runs(opened, keep, dry_run=dry_run)
    amount = format_count(len(sizes), "run")
    _print_output(f"{verb} {amount} ({decimal(sum(sizes.values()))}) in {opened.location}.")
    for name in sizes:
        _print_output(f"  {name}")


def push(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="A directory or zip of data.")],
    destination: Annotated[
        str | None,
        typer.Argument(
            metavar="DESTINATION",
            help="s3://bucket/prefix. Default: s3://melaflow/data/ and the directory's name.",
        ),
    ] = None,
    overwrite: Annotated[
        bool,
        typer.Option("--overwrite", help="Replace files even if they seem to be another data set."),
    ] = False,
) -> None:
    """Upload a data set to MinIO. Run it again to send only what has changed."""
    from melaflow.sources.push import push_source

    pushed = push_source(source, destination, overwrite=overwrite)
    changes = f"{pushed.added:,} added, {pushed.replaced:,} replaced"
    _print_output(f"{pushed.location}: {changes}, {pushed.unchanged:,} unchanged.")


def _print_output(content: object, style: str | None = None) -> None:
    from melaflow.report.progress_display import create_console

    create_console().print(content, style=style)
