"""Installs melaflow from a built wheel and from the last commit's git URL, and runs each demo.

Each gets a new environment, which reuses this one's dependencies instead of installing them.
"""

import importlib.metadata
import os
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def run_demo(source, directory):
    venv.create(directory / "venv")
    python = directory / "venv/bin/python"
    [packages] = directory.glob("venv/lib/python*/site-packages")
    # This environment may itself get its dependencies through a .pth file, so ask where one is.
    dependencies = importlib.metadata.distribution("torch").locate_file("")
    # Python doesn't read the .pth files of a directory added this way, so the checkout is hidden.
    (packages / "dependencies.pth").write_text(str(dependencies))
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run_command(*command):
        subprocess.run(command, cwd=directory, env=env, check=True)

    run_command(
        python, "-m", "pip", "install", "--quiet", "--no-deps", "--ignore-installed", source
    )
    run_command(
        python, "-c", "import melaflow, sys; assert melaflow.__file__.startswith(sys.prefix)"
    )
    env |= {"MELAFLOW_CACHE": str(directory / "cache"), "HF_HUB_OFFLINE": "1"}
    run_command(python.with_name("melaflow"), "demo", "--name", "installed")
    assert (directory / "melaflow-demo/store/runs/installed/report.html").is_file()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        build = [sys.executable, "-P", "-m", "build", "--quiet", "--outdir", directory, ROOT]
        subprocess.run(build, check=True)
        [wheel] = Path(directory).glob("*.whl")
        run_demo(wheel, Path(directory, "from a wheel"))
        run_demo(f"git+{ROOT.as_uri()}", Path(directory, "from git"))
    print("The demo runs from a wheel and from a git URL.")
