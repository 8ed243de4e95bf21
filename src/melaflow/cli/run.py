"""The commands that run or compile a pipeline."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import melaflow
from melaflow import events
from melaflow.cli import options
from melaflow.cli.outputs import PIPELINE_YAML, Output
from melaflow.report.escaping import escape_line

if TYPE_CHECKING:
    from melaflow.form import Settings
    from melaflow.pipelines.local.api import RunResult

_DEMO_DIRECTORY = Path("melaflow-demo")


def run(
    data: options.Data = None,
    preset: options.Preset = None,
    overrides: options.Overrides = None,
    store: options.Store = options.DEFAULT_STORE,
    name: options.RunName = None,
) -> None:
    """Train, evaluate and publish a model on this machine."""
    from melaflow.form import Settings

    values = _collect_settings(Settings, overrides, store, data=data, run_name=name)
    _print_result(melaflow.run(preset=preset, **values))


def adapt(
    data: options.Data = None,
    model: options.Model = None,
    preset: options.Preset = None,
    overrides: options.Overrides = None,
    store: options.Store = options.DEFAULT_STORE,
    name: options.RunName = None,
) -> None:
    """Fit a published model and its threshold to your own labelled images, as a new run."""
    from melaflow.form import AdaptationSettings

    values = _collect_settings(
        AdaptationSettings, overrides, store, data=data, model=model, run_name=name
    )
    _print_result(melaflow.adapt(preset=preset, **values))


def demo(
    overrides: options.Overrides = None,
    store: Annotated[
        str, typer.Option("--store", metavar="STORE", help="Where the demo's runs are kept.")
    ] = str(_DEMO_DIRECTORY / "store"),
    name: options.RunName = None,
) -> None:
    """Run the whole pipeline on a small synthetic data set."""
    from melaflow.form import Settings
    from melaflow.report.progress_display import create_console
    from melaflow.sources.synthetic import generate_dataset

    data = _DEMO_DIRECTORY / "data"
    values = _collect_settings(Settings, overrides, None, data=[str(data)], run_name=name)
    values.setdefault("store", store)
    events.emit_note(f"Generating synthetic images in {data}.")
    generate_dataset(data)
    _print_result(melaflow.run(preset="demo", **values))
    create_console().print(
        f"\nTry the model:  melaflow predict {data}/images --store {shlex.quote(values['store'])}\n"
        "On real data:   melaflow fetch isic2018 && melaflow run --data isic2018"
    )


def ablate(
    data: options.Data = None,
    preset: options.Preset = None,
    overrides: options.Overrides = None,
    store: options.Store = options.DEFAULT_STORE,
    name: options.RunName = None,
) -> None:
    """Compare the five losses and their weights, over seeds."""
    from melaflow.evaluation.records import AblationMetrics
    from melaflow.form import AblationSettings
    from melaflow.pipelines.local.runner import run_locally
    from melaflow.pipelines.local.settings import resolve_local_settings
    from melaflow.report import ablation, formatting, terminal
    from melaflow.report.progress_display import create_console
    from melaflow.store import open_store

    values = _collect_settings(AblationSettings, overrides, store, data=data, run_name=name)
    report = run_locally(resolve_local_settings(preset, AblationSettings, values)).report
    content = open_store(report.rpartition("/")[0]).read("ablation.json")
    metrics = AblationMetrics.model_validate_json(content)
    console = create_console()
    for title, table in ablation.build_tables(metrics).items():
        console.print("", title, terminal.render_table(table), sep="\n", soft_wrap=False)
    lines = ["", *formatting.list_caveats(metrics), f"Report: {report}"]
    console.print("\n".join(map(escape_line, lines)))


def compile_(
    preset: options.Preset = None,
    overrides: options.Overrides = None,
    image: Annotated[
        str, typer.Option("--image", metavar="IMAGE", help="The container image of every step.")
    ] = "melaflow:latest",
    out: Annotated[
        Path | None,
        typer.Option(
            "--out", metavar="FILE", help="Without it, pipeline.yaml, adapt.yaml or ablation.yaml."
        ),
    ] = None,
    overwrite: options.Overwrite = False,
    ablation: options.Ablation = False,
    adapt: options.Adapt = False,
) -> None:
    """Write the pipeline as YAML for KFP, with these settings as its form's defaults."""
    from melaflow.pipelines.compile import compile_pipeline
    from melaflow.pipelines.presets import resolve_settings
    from melaflow.report.progress_display import create_console

    settings = resolve_settings(preset, overrides, options.select_form(ablation, adapt))
    out = out or Path("ablation.yaml" if ablation else "adapt.yaml" if adapt else "pipeline.yaml")
    Output(out, PIPELINE_YAML, overwrite).write(compile_pipeline(settings, image))
    create_console().print(f"Wrote {out}.")


def _collect_settings(
    settings_class: type["Settings"], overrides: list[str] | None, store: str | None, **rest: Any
) -> dict[str, Any]:
    """The settings that the options give, and then those of -p."""
    from melaflow.pipelines.presets import parse_overrides

    rest["store"] = None if store == options.DEFAULT_STORE else store  # A preset overrides it.
    given = {name: value for name, value in rest.items() if value is not None}
    return given | parse_overrides(overrides, settings_class)


def _print_result(result: "RunResult") -> None:
    from melaflow.report import adaptation, formatting, terminal, verdict
    from melaflow.report.progress_display import create_console

    metrics = result.metrics
    lines = [verdict.format_headline(metrics), formatting.format_verdict(metrics)]
    lines += formatting.list_caveats(metrics)
    if metrics.adaptation:
        lines += adaptation.describe_adaptation(metrics)
    if decision := result.decision:
        lines.append(f"{decision.verdict.capitalize()}: {decision.reason}")
    lines += [f"Run:    {result.run}", f"Report: {result.report}"]
    console = create_console()
    console.print("", terminal.render_metrics_table(metrics), "", sep="\n", soft_wrap=False)
    console.print("\n".join(map(escape_line, lines)))
