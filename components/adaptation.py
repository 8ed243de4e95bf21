"""The steps that only an adaptation has."""

from kfp import dsl
from kfp.dsl import Artifact, Dataset, Input, Model, Output

from melaflow.components import ui
from melaflow.components.definition import component
from melaflow.components.runtime import get_directory, run_step
from melaflow.workflows.jobs import AdaptationBlendJob, AdaptationSplitJob, FineTuningJob


@component
def split_folds(
    job: str, dataset: Input[Dataset], folded: Output[Dataset], record: Output[Artifact]
) -> None:
    """Assigns the lesions and patients that the parent has not seen to folds."""
    with run_step("split", [dataset], [folded, record]):
        from melaflow.workflows.adaptation.split import split_into_folds

        split_into_folds(
            get_directory(dataset),
            AdaptationSplitJob.model_validate_json(job),
            folded=get_directory(folded),
            record=get_directory(record),
        )


@component
def fine_tune(job: str, gpus: str, folded: Input[Dataset], tuned: Output[Model]) -> None:
    """Fine-tunes the parent's networks under nested cross-validation."""
    with run_step("fine-tune", [folded], [tuned], gpus=gpus):
        from melaflow.workflows.adaptation.steps import fine_tune_parent

        parsed = FineTuningJob.model_validate_json(job)
        fine_tune_parent(get_directory(folded), parsed, get_directory(tuned))


@component
def blend_adaptation(
    job: str,
    gpus: str,
    folded: Input[Dataset],
    tuned: Input[Model],
    record: Input[Artifact],
    model: Output[Model],
    history: Output[Artifact],
) -> None:
    """Chooses among the parent, a refitted blend and the fine-tuned model, and sets thresholds."""
    with run_step("blend", [tuned], [model, history], gpus=gpus):
        from melaflow.workflows.adaptation.steps import blend_adapted

        blend_adapted(
            get_directory(folded),
            get_directory(tuned),
            get_directory(record),
            AdaptationBlendJob.model_validate_json(job),
            model=get_directory(model),
            history=get_directory(history),
        )


@component
def evaluate_adaptation(
    gpus: str,
    folded: Input[Dataset],
    model: Input[Model],
    history: Input[Artifact],
    evaluation: Output[Artifact],
    metrics: Output[dsl.Metrics],
    curves: Output[dsl.ClassificationMetrics],
    summary: Output[dsl.Markdown],
) -> None:
    """Computes the metrics of the cross-validated predictions."""
    with run_step("evaluate", [model], [evaluation], gpus=gpus):
        from melaflow.workflows.adaptation.steps import evaluate_adapted

        evaluate_adapted(*map(get_directory, [folded, model, history, evaluation]))
        ui.log_evaluation(get_directory(evaluation), metrics, curves, summary)
