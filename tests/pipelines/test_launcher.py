"""Real toy components, through the real launcher."""

import json
import sys

import pytest
from kfp import dsl

from melaflow import events
from melaflow.components.definition import component
from melaflow.components.runtime import get_directory, run_step
from melaflow.pipelines.local.launcher import Launcher


def run_toy_step(code: str, gpus: str, out: dsl.Output[dsl.Artifact]):
    with run_step("unet", outputs=[out], gpus=gpus):
        get_directory(out).mkdir()
        (get_directory(out) / "half").write_text("written")
        exec(code)


@pytest.fixture
def launch(tmp_path, monkeypatch, pytestconfig):
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath))  # The step imports this module.
    container = component(run_toy_step).component_spec.implementation.container
    with (tmp_path / "log").open("a") as log:
        launcher = Launcher(log, tmp_path)

        def run(code, gpus="0"):
            inputs = {
                "inputs": {"parameterValues": {"code": code, "gpus": gpus}},
                "outputs": {
                    "artifacts": {"out": {"artifacts": [{"uri": str(tmp_path / "task/out")}]}},
                    "outputFile": str(tmp_path / "task/output.json"),
                },
            }
            arguments = [json.dumps(inputs) if arg == "{{$}}" else arg for arg in container.args]
            received = []
            with events.add_listener(received.append):
                succeeded = launcher.run([*container.command, *arguments])
            assert succeeded == (launcher.failure is None)
            return launcher.failure, [event.text for event in received]

        yield run


def test_events_arrive_and_prints_go_to_the_log(launch, tmp_path, capfd):
    failure, texts = launch(
        "from melaflow import events; events.emit_note('é python3'); print('noise')"
    )
    assert failure is None
    assert texts[:2] == ["Train U-Net", "é python3"]
    assert "\nnoise\n" in (tmp_path / "log").read_text()
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("import melaflow; raise melaflow.Refusal('One.\\nTwo.')", "One.\nTwo."),
        ("1 / 0", "Train U-Net failed: ZeroDivisionError: division by zero\nDetails: "),
        ("raise OSError(28, 'No space left on device')", "The disk is full."),
        ("bytearray(1 << 60)", "Out of memory. Lower batch_size"),
        (
            "import os; os.kill(os.getpid(), 9)",
            "Train U-Net was killed, probably out of memory",
        ),
    ],
    ids=["refusal", "bug", "disk", "memory", "killed"],
)
def test_a_failure_gives_its_cause_leaves_no_output_and_ends_the_run(
    launch, tmp_path, code, message
):
    failure, _ = launch(code)
    assert failure.startswith(message)
    assert not (tmp_path / "task").exists()
    assert launch("pass") == (failure, [])


def test_a_step_that_was_given_a_gpu_and_sees_none_does_no_work(launch, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    failure, _ = launch("1 / 0", gpus="1")
    assert "given a GPU" in failure
    assert "gpus=0" in failure


def test_a_step_that_was_given_no_gpu_sees_none_and_is_not_in_a_pod(launch, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    failure, _ = launch(
        "import os; assert os.environ['CUDA_VISIBLE_DEVICES'] == '';"
        " assert 'KUBERNETES_SERVICE_HOST' not in os.environ"
    )
    assert failure is None


def test_the_interpreter_may_have_any_path_and_the_directory_any_modules(
    launch, tmp_path, monkeypatch
):
    environment = tmp_path / "it's my venv"
    environment.symlink_to(sys.prefix)
    monkeypatch.setattr(sys, "executable", sys.executable.replace(sys.prefix, str(environment)))
    (tmp_path / "work").mkdir()
    (tmp_path / "work" / "json.py").write_text("raise SystemExit('the wrong json')")
    monkeypatch.chdir(tmp_path / "work")
    assert launch("pass")[0] is None
