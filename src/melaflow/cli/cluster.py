"""The commands for a cluster: submit, schedule and doctor."""

import os
from pathlib import Path
from typing import Annotated

import typer

from melaflow import events
from melaflow.cli import options
from melaflow.errors import Refusal

Host = Annotated[
    str,
    typer.Option(
        envvar="KF_PIPELINES_ENDPOINT",
        metavar="URL",
        help="KFP's address, such as http://localhost:8080.",
    ),
]
Namespace = Annotated[
    str,
    typer.Option(
        envvar="KF_PIPELINES_NAMESPACE",
        metavar="NAME",
        help="Where runs go: your profile's, on a multi-user Kubeflow.",
    ),
]
Token = Annotated[
    str,
    typer.Option(
        envvar="KF_PIPELINES_TOKEN",
        show_default=False,
        help="A bearer token for KFP. Prefer KF_PIPELINES_TOKEN, which `ps` doesn't show.",
    ),
]
TokenFile = Annotated[
    Path | None,
    typer.Option(
        envvar="KF_PIPELINES_SA_TOKEN_PATH",
        help="Without --token: a file with a token that is renewed. It is read for every request.",
    ),
]
CaCert = Annotated[
    Path | None,
    typer.Option(exists=True, dir_okay=False, help="The CA of KFP's certificate, if private."),
]
_IMAGE = typer.Option(
    envvar="MELAFLOW_IMAGE", metavar="NAME@DIGEST", help="The image that you built and pushed."
)
Store = Annotated[
    str | None,
    typer.Option(
        "--store",
        metavar="STORE",
        help="Where runs are kept: s3://bucket/prefix. Default: MELAFLOW_STORE, if it is one.",
    ),
]


def _resolve_store(option: str | None) -> str | None:
    """--store, or else MELAFLOW_STORE unless it names a directory, which is for local runs."""
    variable = os.environ.get("MELAFLOW_STORE")
    if option is not None or not variable:
        return option
    if variable.startswith("s3://"):
        return variable
    events.emit_note(f"Ignoring MELAFLOW_STORE={variable!r}: a cluster needs an s3:// URI.")
    return None


def submit(
    host: Host,
    image: Annotated[str, _IMAGE],
    data: options.Data = None,
    preset: options.Preset = None,
    overrides: options.Overrides = None,
    store: Store = None,
    name: options.RunName = None,
    ablation: options.Ablation = False,
    adapt: options.Adapt = False,
    model: Annotated[
        str | None,
        typer.Option("--model", metavar="RUN", help="The run to adapt. Implies --adapt."),
    ] = None,
    upload_only: Annotated[
        bool, typer.Option("--upload-only", help="Start nothing: runs are started in the KFP UI.")
    ] = False,
    wait: Annotated[
        bool, typer.Option("--wait", help="Wait for the run, and fail unless it succeeds.")
    ] = False,
    summary: Annotated[
        typer.FileTextWrite | None,
        typer.Option(
            mode="a",
            encoding="utf-8",
            lazy=True,
            help="Wait, then add the decision and aggregate figures to this Markdown file.",
        ),
    ] = None,
    namespace: Namespace = "kubeflow",
    token: Token = "",
    token_file: TokenFile = None,
    ca_cert: CaCert = None,
) -> None:
    """Upload the pipeline to a KFP cluster, and start a run there."""
    from melaflow.pipelines import presets
    from melaflow.pipelines.cluster import submit as kfp
    from melaflow.pipelines.cluster.server import Server
    from melaflow.registry import runs
    from melaflow.report.progress_display import create_console
    from melaflow.store import open_store
    from melaflow.store.protected_paths import refuse_protected_path

    if upload_only and (wait or summary):
        raise Refusal("--upload-only starts no run to wait for. Leave out one of the options.")
    if ablation and summary:
        raise Refusal("--summary is for a training run. The ablation's tables are in the KFP UI.")
    form = options.select_form(ablation, adapt or model is not None)
    settings = presets.resolve_settings(
        preset, overrides, form, data=data, store=_resolve_store(store), run_name=name, model=model
    )
    server = Server(host, namespace, token, ca_cert, token_file)
    if upload_only:
        pipeline, version = kfp.upload_pipeline(server, settings, image)
        create_console().print(server.format_url(f"pipelines/details/{pipeline}/version/{version}"))
        return
    if summary:
        refuse_protected_path(Path(summary.name), "--summary")
        summary.flush()  # Opens the file, so that an unwritable path is refused before the run.
        # Detect an unreachable store now, not after training.
        name = settings.run_name or runs.generate_run_name()
        runs.refuse_name_in_use(open_store(settings.store), name)
        settings = settings.model_copy(update={"run_name": name})
    run_id = kfp.start_run(server, settings, image)
    create_console().print(server.format_url(f"runs/details/{run_id}"))
    if wait or summary:
        kfp.wait_for_run(server, run_id)
    if summary:
        summary.write(kfp.render_run_summary(settings))


def schedule(
    host: Host,
    image: Annotated[str, _IMAGE] = "",
    cron: Annotated[
        str, typer.Option(help="Five-field cron, in the server's time zone, usually UTC.")
    ] = "0 3 * * 1",
    data: options.Data = None,
    preset: options.Preset = None,
    overrides: options.Overrides = None,
    store: Store = None,
    name: Annotated[
        str, typer.Option(help="The schedule's name. One of that name is replaced.")
    ] = "melaflow-retraining",
    remove: Annotated[bool, typer.Option("--remove", help="Delete the schedule.")] = False,
    namespace: Namespace = "kubeflow",
    token: Token = "",
    token_file: TokenFile = None,
    ca_cert: CaCert = None,
) -> None:
    """Retrain on a KFP cluster regularly, promoting only better models."""
    from melaflow.pipelines import presets
    from melaflow.pipelines.cluster import submit as kfp
    from melaflow.pipelines.cluster.server import Server
    from melaflow.report.progress_display import create_console

    server = Server(host, namespace, token, ca_cert, token_file)
    if remove:
        prefix = "Removed the" if kfp.delete_schedules(server, name) else "There is no"
        create_console().print(f"{prefix} schedule {name}.")
        return
    settings = presets.resolve_settings(preset, overrides, data=data, store=_resolve_store(store))
    if "promote" not in settings.model_fields_set:
        settings = settings.model_copy(update={"promote": True})
    schedule_id = kfp.create_schedule(server, settings, image, name, cron)
    create_console().print(server.format_url(f"recurringrun/details/{schedule_id}"))


def doctor(
    host: Host,
    preset: options.Preset = None,
    overrides: options.Overrides = None,
    store: Store = None,
    kubeconfig: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="Instead of kubectl's own.")
    ] = None,
    context: Annotated[str | None, typer.Option(help="Instead of the current one.")] = None,
    cuda: Annotated[
        int, typer.Option(min=12, max=13, help="The major CUDA version of the image's torch.")
    ] = 13,
    namespace: Namespace = "kubeflow",
    token: Token = "",
    token_file: TokenFile = None,
    ca_cert: CaCert = None,
) -> None:
    """Check that a cluster can run the pipeline with these settings."""
    from melaflow.pipelines import presets
    from melaflow.pipelines.cluster.doctor import check_cluster
    from melaflow.pipelines.cluster.server import Server
    from melaflow.report.progress_display import create_console

    settings = presets.resolve_settings(preset, overrides, store=_resolve_store(store))
    server, failed = Server(host, namespace, token, ca_cert, token_file), False
    for result in check_cluster(server, settings, kubeconfig, context, cuda):
        style = "red" if result.status == "FAILED" else None
        text = result.text.replace("\n", "\n" + " " * 18)
        create_console().print(f"{result.status:8}{result.subject:10}{text}", style=style)
        failed |= result.status == "FAILED"
    if failed:
        raise typer.Exit(1)
