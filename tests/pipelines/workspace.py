"""A user's working directory with its own cache, in which the real command runs."""

import importlib
import json
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

from melaflow.components.runtime import TITLES
from melaflow.sources.synthetic import generate_dataset

COMMAND = Path(sys.executable).with_name("melaflow")
BACKBONE = "resnet18.a1_in1k"
LESION_COUNT = 80
# The smallest values with which every step works.
TINY_SETTINGS = {
    "weights": "none",
    "gpus": "0",
    "image_size": 32,
    "batch_size": 8,
    "views": 1,
    "covd_backbones": [BACKBONE],
    "covd_epochs": 8,
    "covd_learning_rate": 3e-3,  # At the default, its few steps leave the scores nearly constant.
    "unet_size": 32,
    "unet_epochs": 3,
    "resnet_size": 32,
    "resnet_epochs": 3,
    "aoa_evaluations": 4,
    "min_auc": 0,
    "min_sensitivity": 0,
    "min_specificity": 0,
    "min_melanomas": 1,
}
STEPS = [step for step in TITLES if step not in ("external", "fine-tune")]


@dataclass
class Workspace:
    directory: Path
    env: dict = field(default_factory=dict)

    @classmethod
    def create(cls, directory):
        generate_dataset(directory / "data", lesions=LESION_COUNT)
        (directory / "tiny.yaml").write_text(json.dumps(TINY_SETTINGS))
        return cls(directory, {"MELAFLOW_CACHE": str(directory / "melaflow")})

    @property
    def cache(self):
        return self.directory / "melaflow"

    def copy_package(self):
        """Make commands run a copy of melaflow's source, and return that copy's directory."""
        code = self.directory / "code"
        for name in ("melaflow", "melaflow.components", "melaflow.pipelines"):
            [source] = importlib.import_module(name).__path__
            shutil.copytree(source, code / name.replace(".", "/"), dirs_exist_ok=True)
        self.env["PYTHONPATH"] = str(code)
        return code / "melaflow"

    def start(self, *arguments, **env):
        return subprocess.Popen(
            [COMMAND, *map(str, arguments)],
            cwd=self.directory,
            env=os.environ | {"TTY_COMPATIBLE": "0", "HF_HUB_OFFLINE": "1"} | self.env | env,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            # A shell's background job inherits SIGINT as ignored.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )

    def start_run(self, *arguments, **env):
        return self.start("run", "--data", "data", "--preset", "tiny.yaml", *arguments, **env)

    def run(self, *arguments, **env):
        return wait_for_exit(self.start_run(*arguments, **env))

    def run_until_step(self, last, *arguments, **env):
        """A run's output until it starts the step `last`. The run is then killed."""
        with self.start_run(*arguments, **env) as process:
            try:
                return read_until_step(process, last)
            finally:
                process.kill()


@dataclass
class CommandOutput:
    stderr: str
    stdout: str = ""

    def _parse_steps(self, reused):
        lines = [line for line in self.stderr.splitlines() if line.endswith("reused") == reused]
        return [step for line in lines for step in TITLES if line.split(":")[0] == TITLES[step]]

    @property
    def executed_steps(self):
        return self._parse_steps(reused=False)

    @property
    def cached_steps(self):
        return self._parse_steps(reused=True)


def wait_for_exit(process, status=0):
    stdout, stderr = process.communicate()
    assert process.returncode == status, stderr
    return CommandOutput(stderr, stdout)


def read_until_step(process, step):
    output = CommandOutput("")
    for line in process.stderr:
        output.stderr += line
        if step in output.executed_steps:
            return output
    raise AssertionError(f"{step} never started:\n{output.stderr}")
