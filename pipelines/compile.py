"""Compiles a pipeline to KFP's YAML."""

import tempfile
from pathlib import Path
from typing import Any

from kfp import compiler, dsl

from melaflow.components.definition import declare_inputs
from melaflow.form import OTHER_SETTINGS, AblationSettings, AdaptationSettings, Settings
from melaflow.pipelines import dags, placement
from melaflow.pipelines.builder import Builder

_DAG_BUILDERS = {
    Settings: dags.build_training_dag,
    AblationSettings: dags.build_ablation_dag,
    AdaptationSettings: dags.build_adaptation_dag,
}


def compile_pipeline(settings: Settings, image: str, *, local: bool = False) -> str:
    """Compile with `settings` as the run form's defaults. Their class selects the pipeline.

    `local` omits what only a cluster can use: placement, retries and parallel loops.
    """
    build_dag = _DAG_BUILDERS[type(settings)]
    fields, defaults = settings.get_parameter_fields(), settings.dump_parameters()

    def define_pipeline(*parameters: Any) -> dict:
        form = dict(zip(fields, parameters, strict=True))
        return build_dag(Builder(form, defaults[OTHER_SETTINGS], image, local))

    define_pipeline.__doc__ = build_dag.__doc__
    declare_inputs(fields, defaults)(define_pipeline)
    root = None if local else placement.PIPELINE_ROOT
    pipeline = dsl.pipeline(define_pipeline, name=settings.PIPELINE_NAME, pipeline_root=root)
    with tempfile.TemporaryDirectory() as directory:
        compiler.Compiler().compile(pipeline, f"{directory}/pipeline.yaml")
        return Path(directory, "pipeline.yaml").read_text(encoding="utf-8")
