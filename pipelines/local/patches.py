"""Patches of kfp.local's internals, which are why kfp is pinned.

tests/pipelines/test_patches.py has a test for each, which fails once kfp no longer needs it.
"""

import copy
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

from kfp import dsl
from kfp.local.cache import LocalCache
from kfp.local.orchestrator import enhanced_dag_orchestrator as orchestrator
from kfp.local.status import Status
from kfp.local.subprocess_task_handler import SubprocessTaskHandler

from melaflow import events
from melaflow.components.runtime import get_size_bytes
from melaflow.pipelines.local.launcher import Launcher
from melaflow.version import compute_code_digest


@contextmanager
def patch_kfp_local(launcher: Launcher, pipeline_root: Path) -> Iterator[None]:
    get, put, code_digest = LocalCache.get, LocalCache.put, compute_code_digest()
    run_kfp_loop = orchestrator._run_parallel_for_task

    def launch_step(handler: SubprocessTaskHandler) -> Status:
        return Status.SUCCESS if launcher.run(handler.full_command) else Status.FAILURE

    def get_if_intact(cache: LocalCache, key: str) -> dict[str, Any] | None:
        outputs = None if launcher.failure else get(cache, key)
        return outputs if outputs and _reuse_outputs(outputs, pipeline_root) else None

    def put_if_code_unchanged(cache: LocalCache, key: str, outputs: dict[str, Any]) -> None:
        """`key` derives from the code digest at the start of the run."""
        compute_code_digest.cache_clear()
        if compute_code_digest() == code_digest:
            put(cache, key, outputs)
        else:
            events.emit_note("melaflow's code changed during this run, so that step isn't cached.")

    def run_loop(task_name: str, task_spec: Any, io_store: Any, **rest: Any) -> bool:
        """kfp.local finds no items in a named output, and gives an empty loop no outputs.

        It also replaces a loop's other inputs from tasks with the item, so they become constants.
        """
        task_spec = copy.deepcopy(task_spec)
        for name, parameter in task_spec.inputs.parameters.items():
            if parameter.HasField("task_output_parameter"):
                source = parameter.task_output_parameter
                value = io_store.get_task_output(source.producer_task, source.output_parameter_key)
                if name == task_spec.parameter_iterator.items.input_parameter:
                    io_store.put_parent_input(name, value)
                else:
                    parameter.runtime_value.constant.string_value = value
        for key in rest["components"][task_spec.component_ref.name].output_definitions.artifacts:
            io_store.put_task_output(task_name, key, [])
        return run_kfp_loop(task_name=task_name, task_spec=task_spec, io_store=io_store, **rest)

    with (
        patch.object(SubprocessTaskHandler, "run", launch_step),
        patch.object(LocalCache, "get", get_if_intact),
        patch.object(LocalCache, "put", put_if_code_unchanged),
        patch.object(orchestrator, "_run_parallel_for_task", run_loop),
        # Otherwise kfp.local substitutes its workspace for this text in a user's path.
        patch.object(dsl.constants, "WORKSPACE_MOUNT_PATH", dsl.WORKSPACE_PATH_PLACEHOLDER),
    ):
        yield


def _reuse_outputs(outputs: dict[str, dsl.Artifact], root: Path) -> bool:
    """Accept a cache hit if its artifacts still have their recorded sizes."""
    artifacts = [artifact for artifact in outputs.values() if "bytes" in artifact.metadata]
    path = Path(artifacts[0].path)
    if not path.is_relative_to(root):  # A copied cache refers to the original's files.
        return False
    if any(get_size_bytes(artifact) != artifact.metadata["bytes"] for artifact in artifacts):
        return False
    os.utime(root / path.relative_to(root).parts[0])  # `prune` reads it as the time of last use.
    if title := artifacts[0].metadata.get("step"):
        events.emit_note(f"{title}: unchanged, reused")
    return True
