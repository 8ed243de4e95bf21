"""The steps of the registered methods: one function, under the name of each step."""

from contextlib import ExitStack
from pkgutil import resolve_name

from kfp.dsl import Dataset, Input, Model, Output

from melaflow.components.definition import component
from melaflow.components.runtime import get_directory, run_step
from melaflow.methods import METHOD_STEPS
from melaflow.workflows.jobs import TrainingJob


def run_method_step(
    job: str,
    model: Output[Model],
    gpus: str = "0",
    train: Input[Dataset] = None,
    mask_source: Input[Dataset] = None,
    previous: Input[Model] = None,
) -> None:
    """Calls the function of the step that `job` names, with the inputs that its spec lists."""
    parsed = TrainingJob.model_validate_json(job)
    step = METHOD_STEPS[parsed.step]
    artifacts = {"train": train, "mask_source": mask_source, "previous": previous}
    inputs = {name: artifact for name, artifact in artifacts.items() if artifact}
    values = {name: get_directory(inputs[name]) for name in inputs} | {"variant": parsed.variant}
    label = parsed.trial or parsed.variant
    if parsed.fold is not None:
        label = f"{label} fold {parsed.fold + 1}".strip()
    with (
        run_step(step.name, list(inputs.values()), [model], gpus=gpus, label=label),
        ExitStack() as stack,
    ):
        from melaflow.dataset import folds

        if parsed.fold is not None and train:
            directory = folds.exclude_fold(get_directory(train), parsed.fold)
            values["train"] = stack.enter_context(directory)
        arguments = [*(values[name] for name in step.inputs), step.settings.parse(parsed.settings)]
        resolve_name(step.function)(*arguments, get_directory(model))
        if parsed.fold is not None:
            folds.write_fold_index(get_directory(model), parsed.fold)


COMPONENTS = {name: component(run_method_step, name) for name in METHOD_STEPS}
