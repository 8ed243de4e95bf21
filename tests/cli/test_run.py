import pytest
import yaml
from typer.testing import CliRunner

from melaflow.cli import run
from melaflow.cli.app import app
from melaflow.pipelines.local import api
from melaflow.pipelines.presets import resolve_settings


def invoke_cli(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


@pytest.fixture
def capture_settings(monkeypatch):
    """The settings that a command would train with, and the command's result."""

    def invoke_command(*arguments, gpu=False):
        settings = []
        monkeypatch.setattr("melaflow.pipelines.local.settings._has_gpu", lambda: gpu)
        monkeypatch.setattr(api, "_publish_run", settings.append)
        monkeypatch.setattr(run, "_print_result", lambda result: None)
        result = invoke_cli(*arguments)
        assert result.exit_code == 0, result.output
        return settings[0], result

    return invoke_command


@pytest.mark.parametrize(
    ("arguments", "gpu", "preset", "gpus"),
    [
        ([], False, "quick", "0"),
        ([], True, "full", "1"),
        (["-p", "gpus=0"], True, "quick", "0"),
        (["--preset", "full"], False, "full", "0"),
        (["-p", "gpus=1"], False, "full", "1"),
    ],
)
def test_without_a_gpu_or_a_preset_it_takes_quick_and_says_so(
    capture_settings, arguments, gpu, preset, gpus
):
    settings, result = capture_settings("run", "--data", "x", *arguments, gpu=gpu)
    assert settings == resolve_settings(preset, [], data=["x"], store="melaflow-store", gpus=gpus)
    assert ("quick" in result.stderr) == (preset == "quick")


def test_the_store_can_come_from_a_preset_the_environment_or_an_option(
    capture_settings, tmp_path, monkeypatch
):
    (tmp_path / "own.yaml").write_text("data: [x]\nstore: preset")
    own = ["run", "--preset", tmp_path / "own.yaml"]
    assert capture_settings(*own)[0].store == "preset"
    monkeypatch.setenv("MELAFLOW_STORE", "environment")
    assert capture_settings(*own)[0].store == "environment"
    assert capture_settings(*own, "--store", "option")[0].store == "option"


def test_the_demo_keeps_out_of_the_users_store_and_ends_with_real_data(
    capture_settings, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MELAFLOW_STORE", "real")
    settings, result = capture_settings("demo")
    assert (settings.store, settings.weights) == ("melaflow-demo/store", "none")
    assert (tmp_path / settings.data[0] / "metadata.csv").is_file()
    assert "synthetic" in result.stderr
    assert "melaflow run --data" in result.stdout.splitlines()[-1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run"], "Give the labelled images with --data"),
        (["run", "--data", "x", "--name", "../up"], "run_name='../up'"),
        (["run", "--data", "x", "-p", "[red]sead\x1b[2J=1"], "No setting '[red]sead\\x1b[2J'."),
        (["compile", "--out", "/dev/null/pipeline.yaml"], "/dev/null/pipeline.yaml"),
    ],
)
def test_a_refusal_is_one_line_on_standard_error(arguments, message):
    result = invoke_cli(*arguments)
    assert (result.exit_code, result.stdout) == (1, "")
    [line] = result.stderr.splitlines()
    assert message in line


def test_a_cache_that_cannot_be_written_is_refused_by_name(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("MELAFLOW_CACHE", str(tmp_path / "file"))
    result = invoke_cli("run", "--data", "x")
    assert result.exit_code == 1
    assert result.stderr.splitlines()[-1].startswith(f"Can't use {tmp_path / 'file'}")


def test_compile_makes_the_preset_and_p_the_forms_defaults(tmp_path):
    out = tmp_path / "any name"
    result = invoke_cli(
        "compile", "--preset", "paper-covd", "-p", "seed=7", "--image", "i", "--out", out
    )
    assert result.exit_code == 0, result.output
    spec = next(yaml.safe_load_all(out.read_bytes()))
    form = spec["root"]["inputDefinitions"]["parameters"]
    assert (form["split_by"]["defaultValue"], form["seed"]["defaultValue"]) == ("image", 7)
    assert spec["deploymentSpec"]["executors"]["exec-covd"]["container"]["image"] == "i"
