"""Commands that use a trained model."""

import os
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer

from melaflow import events, parallel
from melaflow.cli import options
from melaflow.cli.outputs import HTML_PAGE, SCORES_CSV, Output

_ID_SETTINGS = ["image_column", "patient_column", "lesion_column"]


def predict(
    images: Annotated[
        list[str],
        typer.Argument(
            metavar="IMAGES...", help="Image files, directories, zips or s3:// prefixes."
        ),
    ],
    model: options.Model = None,
    store: options.Store = options.DEFAULT_STORE,
    overrides: options.Overrides = None,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="A CSV file, or FILE.html for a review page. Default: CSV on standard output.",
        ),
    ] = None,
    overwrite: options.Overwrite = False,
    overlays: Annotated[
        Path | None,
        typer.Option(metavar="DIRECTORY", help="Also draw each image's mask and heat map here."),
    ] = None,
) -> None:
    """Score images for melanoma, as a table or as a page for review."""
    parallel.limit_thread_pools()
    from melaflow.settings import DataSettings
    from melaflow.workflows.predict import predict_images

    values = options.parse_allowed_overrides(overrides, _ID_SETTINGS)
    settings = DataSettings.parse(values | {"data": images})
    as_page = out is not None and out.suffix.lower() in (".html", ".htm")
    output_format = HTML_PAGE if as_page else SCORES_CSV
    output = Output(out, output_format, overwrite).open() if out else nullcontext(sys.stdout)
    predict_images(settings, store, model, output, overlays=overlays, as_page=as_page)
    if as_page:
        events.emit_note(f"Wrote {out}")


def serve(
    model: options.Model = None,
    store: options.Store = options.DEFAULT_STORE,
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="Beyond loopback, set MELAFLOW_SERVE_TOKEN.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
) -> None:
    """Answer other software's requests by the Open Inference Protocol (KServe V2)."""
    parallel.limit_thread_pools()
    from melaflow.serving.server import serve_model

    serve_model(store, model, host, port, os.environ.get("MELAFLOW_SERVE_TOKEN", "").strip())


def export(
    model: options.Model = None,
    store: options.Store = options.DEFAULT_STORE,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIRECTORY", help="A new directory to write. Without it, RUN-onnx."),
    ] = None,
) -> None:
    """Write a model as ONNX, with an example and a model card."""
    from melaflow.registry.runs import resolve_run
    from melaflow.store import open_store
    from melaflow.workflows.export import export_run

    run = resolve_run(open_store(store), model)
    export_run(run, out or Path(f"{run.name}-onnx"))
