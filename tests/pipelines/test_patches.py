"""The defects of kfp.local that patches.py corrects. If a test fails, remove its patch."""

import sys
from typing import NamedTuple

import pytest
from kfp import dsl, local
from kfp.local.cache import LocalCache
from kfp.local.config import LocalExecutionConfig
from kfp.local.subprocess_task_handler import replace_python_executable

component = dsl.component(base_image="python", install_kfp_package=False)


@component
def list_items() -> NamedTuple("Items", [("named", list[str]), ("Output", list[str])]):
    return ["item"], []


@component
def write_item(item: str, out: dsl.Output[dsl.Artifact]):
    from pathlib import Path

    Path(out.path).write_text(item)


@component
def count_items(items: dsl.Input[list[dsl.Artifact]]) -> int:
    return len(items or [])


@component
def read_version() -> int:
    import toy_library

    return toy_library.VERSION


@component
def echo(text: str) -> str:
    return text


@pytest.fixture
def local_runner(tmp_path, monkeypatch):
    monkeypatch.setattr(LocalExecutionConfig, "instance", None)
    runner = local.SubprocessRunner(use_venv=False)
    roots = {"pipeline_root": str(tmp_path), "workspace_root": str(tmp_path / "workspace")}
    local.init(runner, enable_caching=True, **roots)


def test_launch_step_is_needed_since_kfp_rewrites_python3_in_parameters():
    command = replace_python_executable(["python3", "--data", "/home/python3/data"], sys.executable)
    assert command[-1] != "/home/python3/data"


def test_get_if_intact_is_needed_since_kfp_serves_an_emptied_artifact(tmp_path):
    cache, file = LocalCache(str(tmp_path / "cache")), tmp_path / "artifact" / "file"
    file.parent.mkdir()
    file.write_text("content")
    cache.put("key", {"out": dsl.Artifact(uri=str(file.parent))})
    file.unlink()
    assert cache.get("key")


def test_put_if_code_unchanged_is_needed_since_kfp_ignores_imported_code(
    local_runner, tmp_path, monkeypatch
):
    @dsl.pipeline
    def pipeline() -> int:
        return read_version().set_caching_options(True).output

    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    for version in (1, 22):
        (tmp_path / "toy_library.py").write_text(f"VERSION = {version}")
        assert pipeline().output == 1


@pytest.mark.parametrize(
    ("output", "error"),
    [
        ("named", "'pipelinechannel--list-items-named' not found"),
        ("Output", "'for-loop-1' not found"),
    ],
    ids=["named output", "empty loop"],
)
def test_run_loop_is_needed_since_kfp_fails_on_such_a_loop(local_runner, output, error):
    @dsl.pipeline
    def pipeline():
        with dsl.ParallelFor(list_items().outputs[output]) as item:
            task = write_item(item=item)
        count_items(items=dsl.Collected(task.output))

    with pytest.raises(ValueError, match=error):
        pipeline()


def test_run_loop_is_needed_since_kfp_replaces_a_loops_other_inputs_with_the_item(
    local_runner, tmp_path
):
    @dsl.pipeline
    def pipeline():
        text = echo(text="outer").output
        with dsl.ParallelFor(["item"]):
            write_item(item=text)

    pipeline()
    assert [file.read_text() for file in tmp_path.rglob("out")] == ["item"]


def test_the_mount_path_patch_is_needed_since_kfp_rewrites_it_in_parameters(local_runner):
    assert echo(text="/home/kfp-workspace/data").output != "/home/kfp-workspace/data"
