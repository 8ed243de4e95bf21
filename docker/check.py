"""Build the image without a registry or a daemon, and run the demo in it: `make image-check`.

Needs root, buildah, runc, debootstrap and micromamba. The base is a minimal Debian built locally,
with conda-forge's Python. The demo runs as an unknown uid, without capabilities or network.
"""

import ast
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BASE = "localhost/melaflow-python"
IMAGE = "localhost/melaflow"
PYTHON_PREFIX = "/opt/python"
WEIGHTS = "resnet18.a1_in1k"


def capture_output(*command: str) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def run_command(*command: str) -> None:
    subprocess.run(command, check=True)


def build_base_image(workspace: Path) -> None:
    root, version = workspace / "root", (ROOT / ".python-version").read_text().strip()
    run_command(
        "debootstrap", "--variant=minbase", "--include=ca-certificates", "bookworm", str(root)
    )
    run_command(
        *("micromamba", "create", "--quiet", "--yes", "--channel=conda-forge", f"python={version}"),
        *(f"--prefix={root}{PYTHON_PREFIX}", f"--relocate-prefix={PYTHON_PREFIX}"),
    )
    container = capture_output("buildah", "from", "scratch")
    run_command("buildah", "add", container, str(root), "/")
    run_command(
        "buildah", "config", "--env", f"PATH={PYTHON_PREFIX}/bin:/usr/sbin:/usr/bin", container
    )
    run_command("buildah", "commit", "--rm", container, BASE)


def build_host_arguments(workspace: Path) -> list[str]:
    """Arguments that pass to the build this host's pip settings, and the files that they name."""
    listed = capture_output(sys.executable, "-m", "pip", "config", "list").splitlines()
    settings = {}
    for line in reversed(listed):  # The environment's come first, and take precedence.
        name, value = line.split("=", 1)
        settings[name.rpartition(".")[2]] = ast.literal_eval(value)
    settings.pop("cache-dir", None)
    config = workspace / "pip.conf"
    lines = [f"{name} = {' '.join(value.split())}" for name, value in settings.items()]
    config.write_text("\n".join(["[global]", *lines]))

    paths = set()
    for token in " ".join(settings.values()).split():
        if token.startswith("file://"):  # A local index links to files beside it.
            paths.add(Path(token.removeprefix("file://")).parent)
        elif token.startswith("/"):
            paths.add(Path(token))
    mounts = [f"{config}:/etc/pip.conf", *(f"{path}:{path}" for path in paths if path.exists())]
    if certificates := os.environ.get("SSL_CERT_FILE"):  # For the download of WEIGHTS.
        mounts.append(f"{certificates}:{PYTHON_PREFIX}/ssl/cacert.pem")
    hub = sorted(name for name in os.environ if re.match("HF_(HUB_DISABLE|ENDPOINT)", name))
    return [f"--volume={mount}:ro" for mount in mounts] + [f"--env={name}" for name in hub]


def build_image() -> None:
    with tempfile.TemporaryDirectory() as directory:
        workspace = Path(directory)
        if f"{BASE}:latest" not in capture_output(
            "buildah", "images", "--format={{.Name}}:{{.Tag}}"
        ):
            build_base_image(workspace)
        run_command(
            *("buildah", "bud", "--runtime=runc", "--layers", "--pull-never", "--network=host"),
            *build_host_arguments(workspace),
            *(f"--build-arg=BASE_IMAGE={BASE}", f"--build-arg=WEIGHTS={WEIGHTS}"),
            *(f"--file={ROOT / 'docker/Dockerfile'}", f"--tag={IMAGE}", str(ROOT)),
        )


def run_demo() -> None:
    container = capture_output("buildah", "from", "--pull-never", IMAGE)
    isolation_options = ("--runtime=runc", "--network=none", "--user=54321:54321", "--cap-drop=all")
    script = (
        "from melaflow.training.weights import verify_weights;"
        f" verify_weights(['{WEIGHTS}'], 'pretrained')"
    )
    try:
        run_command("buildah", "run", *isolation_options, container, "--", "python3", "-c", script)
        run_command("buildah", "run", *isolation_options, container, "--", "melaflow", "demo")
    finally:
        capture_output("buildah", "rm", container)


if __name__ == "__main__":
    build_image()
    run_demo()
