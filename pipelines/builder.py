"""Adds tasks to a DAG, each with its title, image, caching and cluster resources."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from kfp import dsl

from melaflow.components.runtime import TITLES
from melaflow.pipelines import placement
from melaflow.settings import PlacementSettings

# These read state outside the pipeline: the data, and the store.
_NEVER_CACHED = ("check", "publish")


@dataclass(frozen=True)
class Builder:
    """`form` has the pipeline parameters. `compiled_settings` is the default other_settings."""

    form: dict[str, Any]
    compiled_settings: dict[str, Any]
    image: str
    local: bool
    _tasks: list[dsl.PipelineTask] = field(default_factory=list)

    def add_task(self, step: str, component: Any, /, **arguments: Any) -> dsl.PipelineTask:
        """A step that runs a network also receives `gpus`."""
        uses_gpu = step in placement.GPU_STEPS
        task = component(**arguments | ({"gpus": self.form["gpus"]} if uses_gpu else {}))
        task.set_display_name(TITLES[step]).set_container_image(self.image)
        task.set_caching_options(step not in _NEVER_CACHED)
        if self.local:
            # kfp.local runs one task at a time anyway, but in a nondeterministic order.
            task.after(*self._tasks[-1:])
            self._tasks.append(task)
        else:
            placement.configure_task_resources(task, step)
            if uses_gpu:
                selected = {name: self.form[name] for name in PlacementSettings.model_fields}
                placement.request_gpu(task, **selected)
        return task

    @property
    def check_arguments(self) -> dict[str, Any]:
        return self.form | {"compiled_settings": self.compiled_settings}

    def open_loop(self, items: Any) -> Any:
        """It has no title, since backend 2.14 can't collect from a loop that has one."""
        return dsl.ParallelFor(items, parallelism=1 if self.local else None)

    def allow_empty_loops(self) -> AbstractContextManager[Any]:
        """An outer loop of one iteration: KFP's driver collects from an empty loop only if nested.

        dsl.If is no alternative. Argo omits the tasks that depend on a skipped one, and before
        backend 2.17, dsl.OneOf always selects the last branch's artifact.
        """
        return nullcontext() if self.local else self.open_loop(["methods"])
