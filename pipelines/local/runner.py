"""Runs the compiled pipeline on this machine. kfp.local walks the DAG and caches the steps."""

import logging
import os
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from pathlib import Path
from unittest.mock import patch

from kfp import components, local

from melaflow import events
from melaflow.errors import Refusal
from melaflow.form import Settings
from melaflow.pipelines.compile import compile_pipeline
from melaflow.pipelines.local.launcher import Launcher
from melaflow.pipelines.local.patches import patch_kfp_local
from melaflow.pipelines.local.settings import make_paths_absolute
from melaflow.registry.cache import lock_cache
from melaflow.resource_errors import translate_resource_errors
from melaflow.store import get_local_cache_directory
from melaflow.workflows.jobs import PipelineResult


def run_locally(settings: Settings) -> PipelineResult:
    """Run the pipeline that the class of `settings` selects."""
    cache = get_local_cache_directory()
    log_file = cache / "logs" / f"melaflow-{time.strftime('%Y-%m-%d-%H%M%S')}-{os.getpid()}.log"
    with translate_resource_errors(cache):
        log_file.parent.mkdir(parents=True, exist_ok=True)
    with (
        lock_cache(),
        tempfile.TemporaryDirectory(prefix="melaflow-") as temporary_directory,
        # All that KFP prints or logs goes to the log file.
        log_file.open("a", buffering=1, encoding="utf-8") as log,
        redirect_stdout(log),
        warnings.catch_warnings(action="ignore"),
        patch.object(logging.getLogger(), "handlers", [logging.StreamHandler(log)]),
        patch.object(logging, "raiseExceptions", False),
    ):
        compiled = compile_pipeline(make_paths_absolute(settings), "python", local=True)
        pipeline = components.load_component_from_text(compiled)
        local.init(
            local.SubprocessRunner(use_venv=False),
            pipeline_root=str(cache / "steps"),
            workspace_root=str(Path(temporary_directory, "workspace")),  # KFP deletes it.
            raise_on_error=False,
            enable_caching=True,
        )
        launcher = Launcher(log, Path(temporary_directory))
        # In a worker thread, so that SIGINT reaches this one even while KFP waits for a loop.
        with patch_kfp_local(launcher, cache / "steps"), ThreadPoolExecutor(1) as executor:
            try:
                outputs = executor.submit(pipeline).result().outputs
            except KeyboardInterrupt:
                message = "Interrupted. The same command resumes the run."
                events.emit_event(events.Event("refused", message))
                raise
            finally:
                launcher.stop()
    if "Output" not in outputs:
        raise Refusal(launcher.failure or f"The pipeline failed between steps. Details: {log_file}")
    return PipelineResult.model_validate(outputs["Output"])
