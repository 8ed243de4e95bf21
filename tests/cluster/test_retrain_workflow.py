"""The shell scripts of the retraining workflow, with stubs for the programs that they call."""

import os
import subprocess

import pytest
import yaml


@pytest.fixture
def workflow(repository):
    return (repository / ".github/workflows/retrain.yaml").read_text()


@pytest.fixture
def run_last_step(workflow, repository, tmp_path):
    """Runs a job's last step after the shell functions in `stubs`, and returns its output."""

    def run(job, stubs, **env):
        script = yaml.safe_load(workflow)["jobs"][job]["steps"][-1]["run"]
        env |= {"PATH": os.environ["PATH"], "GITHUB_OUTPUT": "/dev/stdout"}
        command = ["bash", "-e", "-c", f"{stubs}\n{script}"]
        return subprocess.check_output(command, env=env, cwd=tmp_path, text=True).splitlines()

    return run


def test_no_kfp_token_is_stored(workflow):
    assert "secrets.KF_PIPELINES" not in workflow


def test_the_image_goes_to_the_configured_registry(run_last_step):
    stubs = "git() { :; }; docker() { :; }; jq() { echo sha256:0; }"
    output = run_last_step("image", stubs, REGISTRY="registry.example:5000", IMAGE_NAME="Team/Mel")
    assert output == ["image=registry.example:5000/team/mel@sha256:0"]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (";", []),
        (
            'seed=1\r\n\r\nnode_selector={"pool": "a"};seed=2; data=s3://b/$(x) *',
            ["seed=1", 'node_selector={"pool": "a"}', "seed=2", "data=s3://b/$(x) *"],
        ),
    ],
)
def test_each_setting_reaches_submit_verbatim(run_last_step, settings, expected):
    arguments = run_last_step("retrain", r'melaflow() { printf "%s\n" "$@"; }', SETTINGS=settings)
    values = [arguments[index + 1] for index, each in enumerate(arguments) if each == "-p"]
    assert values == ["promote=true", *expected]
