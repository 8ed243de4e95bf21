"""The three pipelines. Each method is a loop over its members, which is empty if it is disabled.

check -> ingest -> split -+-> gabor -> unet -> ensemble -> aoa-gru -+-> blend -> evaluate -> publish
                          +-> covd (one task for each backbone) ----+
"""

from typing import Any

from kfp import dsl

from melaflow.components import ablation, adaptation, check, data, results, training
from melaflow.methods import METHODS
from melaflow.pipelines.builder import Builder
from melaflow.specs import MethodSpec


def build_training_dag(dag: Builder) -> Any:
    """Trains and evaluates a melanoma classifier. A research tool, not a medical device."""
    plan = dag.add_task("check", check.check, **dag.check_arguments).outputs
    dataset = dag.add_task("ingest", data.ingest, job=plan["ingest"]).output
    external = dag.add_task("external", data.ingest, job=plan["external"])
    # After the external data, so that it is refused before any GPU is requested.
    split_task = dag.add_task("split", data.split, job=plan["split"], dataset=dataset)
    split = split_task.after(external).outputs

    members = {}
    with dag.allow_empty_loops():
        for name, method in METHODS.items():
            with dag.open_loop(plan[name]) as jobs:
                members[f"{name}_members"] = _add_method_steps(dag, method, jobs, split)

    collected = {key: dsl.Collected(each) for key, each in members.items()}
    blend = _add_blend(dag, plan, split, **collected)
    evaluate = dag.add_task(
        "evaluate", results.evaluate, **blend, test=split["test"], external=external.output
    )
    return _add_publish(dag, plan, blend, evaluate, test=split["test"], record=split["record"])


def build_adaptation_dag(dag: Builder) -> Any:
    """Fits a published run to a clinic's labelled images. A research tool, not a medical device."""
    plan = dag.add_task("check", check.check_adaptation, **dag.check_arguments).outputs
    dataset = dag.add_task("ingest", data.ingest, job=plan["ingest"]).output
    split = dag.add_task(
        "split", adaptation.split_folds, job=plan["split"], dataset=dataset
    ).outputs
    folded = split["folded"]
    tuned = dag.add_task("fine-tune", adaptation.fine_tune, job=plan["fine_tune"], folded=folded)
    blend = dag.add_task(
        "blend", adaptation.blend_adaptation, job=plan["blend"], tuned=tuned.output, **split
    ).outputs
    evaluate = dag.add_task("evaluate", adaptation.evaluate_adaptation, folded=folded, **blend)
    return _add_publish(dag, plan, blend, evaluate, test=folded, record=split["record"])


def build_ablation_dag(dag: Builder) -> Any:
    """Trains with each loss, weight and seed, for the CovD paper's Table 1 and Figure 3."""
    plan = dag.add_task("check", check.check_ablation, **dag.check_arguments).outputs
    dataset = dag.add_task("ingest", data.ingest, job=plan["ingest"]).output
    split = dag.add_task("split", data.split, job=plan["split"], dataset=dataset).outputs

    with dag.open_loop(plan["covd"]) as jobs:
        member = _add_method_steps(dag, METHODS["covd"], jobs, split)
        blend = _add_blend(dag, plan, split, member=member)
        trial = dag.add_task(
            "evaluate", ablation.evaluate_trial, **blend, job=jobs.covd_job, test=split["test"]
        )

    return dag.add_task(
        "publish",
        ablation.publish_ablation,
        parameters=plan["parameters"],
        evaluations=dsl.Collected(trial.output),
        record=split["record"],
    ).outputs["Output"]


def _add_method_steps(dag: Builder, method: MethodSpec, jobs: Any, split: Any) -> Any:
    """Chain the steps that train one member, and return the member."""
    artifacts = {"train": split["train"], "mask_source": split["mask_source"]}
    for step in method.steps:
        inputs = {name: artifacts[name] for name in step.inputs if name != "variant"}
        component, job = training.COMPONENTS[step.name], getattr(jobs, step.job_key)
        artifacts["previous"] = dag.add_task(step.name, component, job=job, **inputs).output
    return artifacts["previous"]


def _add_blend(dag: Builder, plan: Any, split: Any, **members: Any) -> Any:
    inputs = {"job": plan["blend"], "validation": split["validation"]}
    return dag.add_task("blend", results.blend, **inputs, **members).outputs


def _add_publish(dag: Builder, plan: Any, blend: Any, evaluate: Any, **split: Any) -> Any:
    return dag.add_task(
        "publish",
        results.publish,
        parameters=plan["parameters"],
        job_id=dsl.PIPELINE_JOB_ID_PLACEHOLDER,
        model=blend["model"],
        evaluation=evaluate.outputs["evaluation"],
        **split,
    ).outputs["Output"]
