"""One run, killed at each step in turn and then left to finish.

Where MinIO is installed each step is killed twice: once with the store and the checkpoints in
directories, and once with them in a bucket. Both share the finished steps.
"""

import hashlib
import json
import shutil
import signal
import subprocess
import time
from dataclasses import dataclass, field

import pytest

from melaflow.registry.runs import list_runs, open_champion
from melaflow.store import DirectoryStore, open_store
from tests.pipelines.workspace import STEPS, CommandOutput, Workspace, read_until_step

pytestmark = pytest.mark.slow

TRAINING_STEPS = ("unet", "ensemble", "covd")


@dataclass
class Interruption:
    step: str
    signal_number: int
    output: CommandOutput
    status: int
    orphans: list[str]
    store: dict[str, str]


@dataclass
class Storage:
    store: str
    env: dict[str, str]
    before: dict[str, str] = field(default_factory=dict)
    interruptions: list[Interruption] = field(default_factory=list)
    final_output: CommandOutput | None = None


def hash_files(store, prefix=""):
    return {
        key.removeprefix(prefix): hashlib.sha256(store.read(key)).hexdigest()
        for key in store.list(prefix.removesuffix("/"))
    }


def wait_until(condition, timeout_seconds):
    deadline = time.monotonic() + timeout_seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


def list_step_processes(workspace):
    """A step's command line holds the paths of its outputs."""
    processes = subprocess.run(["ps", "-Aww", "-o", "args"], capture_output=True, text=True).stdout
    return [line for line in processes.splitlines() if str(workspace.cache) in line]


def interrupt_step(step, signal_number, workspace, storage):
    cache = open_store(storage.env["MELAFLOW_CACHE"])
    with workspace.start_run(
        "--store", storage.store, "-p", "promote=true", **storage.env
    ) as process:
        try:
            output = read_until_step(process, step)
            if step in TRAINING_STEPS:
                # Includes the previous step's last checkpoint.
                earlier = set(cache.list_entries("checkpoints"))
                assert wait_until(lambda: set(cache.list_entries("checkpoints")) - earlier, 600)
            # To the runner alone, unlike a terminal: it must terminate its step.
            process.send_signal(signal_number)
            output.stderr += process.stderr.read()
        except BaseException:
            process.kill()
            raise
    wait_until(lambda: not list_step_processes(workspace), 5)
    store = hash_files(open_store(storage.store))
    storage.interruptions.append(
        Interruption(
            step, signal_number, output, process.returncode, list_step_processes(workspace), store
        )
    )


@pytest.fixture(scope="module")
def storages(first_run, tmp_path_factory, request):
    workspace = Workspace.create(tmp_path_factory.mktemp("killed"))
    by_kind = {"directory": Storage(str(workspace.directory / "store"), workspace.env)}
    with pytest.MonkeyPatch.context() as patch:
        if shutil.which("minio"):
            server = request.getfixturevalue("minio_server")
            for name, value in server.env.items():
                patch.setenv(name, value)
            bucket = server.bucket()
            # With the cache store in a bucket, steps are kept in the user's cache directory.
            env = {"MELAFLOW_CACHE": f"{bucket}/cache", "XDG_CACHE_HOME": str(workspace.directory)}
            by_kind["minio"] = Storage(f"{bucket}/store", env)
        original = DirectoryStore(first_run[0].directory / "melaflow-store")
        for storage in by_kind.values():
            store = open_store(storage.store)
            for key in ["champion.json", *original.list("keys"), *original.list("runs/first")]:
                store.upload(key, original.get_path(key))
            storage.before = hash_files(store)

        order = list(by_kind.values())
        for index, step in enumerate(STEPS):
            # The storage that was killed last resumes, and the two alternate.
            order.reverse()
            for storage, signal_number in zip(
                order, [signal.SIGKILL, signal.SIGINT][:: 1 if index % 3 else -1], strict=False
            ):
                interrupt_step(step, signal_number, workspace, storage)
        for storage in order:
            storage.final_output = workspace.run(
                "--store", storage.store, "-p", "promote=true", **storage.env
            )
        yield by_kind


@pytest.fixture(params=["directory", "minio"])
def storage(request, require_program):
    if request.param == "minio":
        require_program("minio")
    return request.getfixturevalue("storages")[request.param]


def test_a_killed_run_leaves_the_store_and_the_champion_as_they_were(storage):
    assert "champion.json" in storage.before
    assert [each.step for each in storage.interruptions if each.store == storage.before] == STEPS


def test_no_step_outlives_the_runner(storage):
    assert {each.signal_number for each in storage.interruptions} == {signal.SIGKILL, signal.SIGINT}
    assert [each.step for each in storage.interruptions if each.orphans] == []


def test_ctrl_c_gives_one_line_and_starts_no_further_step(storage):
    for each in filter(lambda item: item.signal_number == signal.SIGINT, storage.interruptions):
        assert each.status == 130
        assert each.output.stderr.endswith("\nInterrupted. The same command resumes the run.\n")
        assert "Traceback" not in each.output.stderr
        assert each.output.executed_steps[-1] == each.step


def test_the_same_command_skips_the_finished_steps(storage):
    for index, each in enumerate(storage.interruptions):
        # The step before this one was the last to be killed, and may be all that is left to do.
        assert set(each.output.executed_steps) <= {"check", STEPS[max(index - 1, 0)], each.step}
    assert storage.final_output.executed_steps == ["check", "publish"]


def test_training_resumes_from_its_checkpoint(storage, storages):
    def list_resumed_steps(storage):
        return [
            each.step
            for each in storage.interruptions
            if "resumes after epoch" in each.output.stderr
        ]

    assert list_resumed_steps(storage)
    after_training = {STEPS[STEPS.index(step) + 1] for step in TRAINING_STEPS}
    assert {
        step for other in storages.values() for step in list_resumed_steps(other)
    } >= after_training


def test_the_resumed_run_gives_the_uninterrupted_runs_model_byte_for_byte(storage):
    store = open_store(storage.store)
    first, resumed = list_runs(store)
    model = hash_files(store, f"runs/{resumed.name}/model/")
    assert any(name.endswith(".safetensors") for name in model)
    assert model == hash_files(store, "runs/first/model/")
    assert resumed.read_table("predictions.parquet").equals(first.read_table("predictions.parquet"))
    assert open_champion(store).name == "first"
    assert json.loads(resumed.read("parameters.json"))["step_seconds"]["unet"] > 0
