"""Options that several commands share."""

from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from melaflow import DEFAULT_STORE as DEFAULT_STORE
from melaflow.errors import Refusal

if TYPE_CHECKING:
    from melaflow.form import Settings

Store = Annotated[
    str,
    Option(
        "--store",
        envvar="MELAFLOW_STORE",
        metavar="STORE",
        help="Where runs are kept: a directory or s3://bucket/prefix.",
    ),
]
Data = Annotated[
    list[str] | None,
    Option(
        "--data",
        metavar="SOURCE",
        help="A directory, zip or s3:// prefix with labelled images. Repeat it for several.",
    ),
]
Preset = Annotated[
    str | None,
    Option(
        "--preset", metavar="NAME", help="full, quick, paper-covd, paper-iaoedtt, or a YAML file."
    ),
]
Overrides = Annotated[
    list[str] | None,
    Option("--parameter", "-p", metavar="NAME=VALUE", help="Change a setting. Lists take commas."),
]
RunName = Annotated[
    str | None, Option("--name", metavar="RUN", help="The run's name. Default: a unique one.")
]
Model = Annotated[
    str | None,
    Option("--model", metavar="RUN", help="Default: the champion, or the latest run not rejected."),
]
Overwrite = Annotated[
    bool, Option("--overwrite", help="Let --out replace an edited output or another file.")
]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
Ablation = Annotated[bool, Option("--ablation", help="The ablation's pipeline.")]
Adapt = Annotated[bool, Option("--adapt", help="The pipeline that adapts a run to your images.")]


def select_form(ablation: bool, adapt: bool) -> type["Settings"]:
    from melaflow.form import AblationSettings, AdaptationSettings, Settings

    if ablation and adapt:
        raise Refusal("The ablation and adapt are separate pipelines. Choose one.")
    return AblationSettings if ablation else AdaptationSettings if adapt else Settings


def parse_allowed_overrides(overrides: list[str] | None, allowed: list[str]) -> dict[str, Any]:
    """The values of -p, for a command that takes only the settings in `allowed`."""
    if not overrides:
        return {}
    from melaflow.form import Settings
    from melaflow.pipelines.presets import parse_overrides

    if any(override.partition("=")[0].strip() not in allowed for override in overrides):
        raise Refusal(f"This command takes only these with -p: {', '.join(allowed)}.")
    return parse_overrides(overrides, Settings)
