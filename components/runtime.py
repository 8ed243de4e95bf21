"""What wraps every step: events, error handling, device selection and timing."""

import json
import os
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path

from kfp.dsl import Artifact

from melaflow import events, parallel, process_setup, resource_errors
from melaflow.errors import Refusal
from melaflow.methods import METHOD_STEPS
from melaflow.records import RunParameters
from melaflow.report import progress_display

# The environment variable with the descriptor of a socket to the local runner. Unset on a cluster.
RUNNER_SOCKET = "MELAFLOW_RUNNER_SOCKET"
REFUSAL_EXIT_STATUS = 3

TITLES = {
    "check": "Check settings and data",
    "ingest": "Ingest images",
    "external": "Ingest external images",
    "split": "Split",
    **{name: step.title for name, step in METHOD_STEPS.items()},
    "fine-tune": "Fine-tune",
    "blend": "Blend and calibrate",
    "evaluate": "Evaluate on test images",
    "publish": "Publish",
}


@contextmanager
def run_step(
    step: str,
    inputs: Sequence[Artifact] = (),
    outputs: Sequence[Artifact] = (),
    *,
    gpus: str = "0",
    label: str = "",
) -> Iterator[None]:
    """Run the block as `step`. `outputs` record its duration and those of upstream steps."""
    title = f"{TITLES[step]}: {label}" if label else TITLES[step]
    start_time = time.monotonic()
    process_setup.tune_process()
    parallel.limit_thread_pools()
    with _forward_events():
        events.emit_event(events.Event("started", title))
        try:
            with resource_errors.translate_resource_errors():
                _select_device(gpus)
                yield
        except Refusal as refusal:
            events.emit_event(events.Event("refused", str(refusal)))
            raise SystemExit(REFUSAL_EXIT_STATUS) from None
        except Exception as error:
            events.emit_event(events.Event("refused", f"{type(error).__name__}: {error}"))
            raise
        seconds = time.monotonic() - start_time
        name = f"{step}/{label}" if label else step
        # As text, because a cluster doesn't preserve nested metadata.
        durations = json.dumps(_get_step_seconds(inputs) | {name: round(seconds, 1)})
        for artifact in outputs:
            size_bytes = get_size_bytes(artifact)
            artifact.metadata.update(step=title, step_seconds=durations, bytes=size_bytes)
        duration = progress_display.format_duration(seconds)
        events.emit_event(events.Event("finished", f"done in {duration}"))


def _get_step_seconds(artifacts: Sequence[Artifact]) -> dict[str, float]:
    """The duration of each step upstream of `artifacts`, from when it ran and was not cached."""
    seconds: dict[str, float] = {}
    for artifact in artifacts:
        seconds |= json.loads(artifact.metadata.get("step_seconds", "{}"))
    return seconds


def parse_parameters(text: str, artifacts: Sequence[Artifact]) -> RunParameters:
    """The check step's `parameters`, with the durations that `artifacts` record."""
    parameters = RunParameters.model_validate_json(text)
    parameters.step_seconds |= _get_step_seconds(artifacts)
    return parameters


def get_directory(artifact: Artifact) -> Path:
    return Path(artifact.path)


def get_size_bytes(artifact: Artifact) -> int:
    return sum(file.stat().st_size for file in get_directory(artifact).rglob("*") if file.is_file())


def write_placeholder(artifact: Artifact) -> None:
    """The output of a step without a job, since KFP has no optional outputs."""
    get_directory(artifact).mkdir(exist_ok=True)
    (get_directory(artifact) / "placeholder").write_text("This run doesn't use this step.\n")
    artifact.metadata["bytes"] = get_size_bytes(artifact)


def is_placeholder(artifact: Artifact) -> bool:
    return (get_directory(artifact) / "placeholder").exists()


def _select_device(gpus: str) -> None:
    """Use a GPU exactly if the step was given one, so that the cache key determines the device."""
    if gpus == "0":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        return
    from melaflow.training.hardware import verify_gpu

    verify_gpu()


@contextmanager
def _forward_events() -> Iterator[None]:
    if RUNNER_SOCKET not in os.environ:
        with progress_display.display_events():
            yield
        return
    runner = socket.socket(fileno=int(os.environ[RUNNER_SOCKET]))
    threading.Thread(target=_exit_with_runner, args=[runner], daemon=True).start()
    with events.add_listener(lambda e: runner.sendall(f"{json.dumps(asdict(e))}\n".encode())):
        yield


def _exit_with_runner(runner: socket.socket) -> None:
    """The runner sends nothing, so this read returns only when it has stopped or died."""
    with suppress(OSError):
        runner.recv(1)
    os._exit(1)
