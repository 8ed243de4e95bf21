"""What each entry point loads. import-linter checks the direction of imports."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
SLOW_PACKAGES = {"torch", "timm", "sklearn", "matplotlib"}


def list_loaded_packages(code):
    report = "import sys; print(*{name.partition('.')[0] for name in sys.modules})"
    result = subprocess.run(
        [sys.executable, "-P", "-c", f"{code}\n{report}"], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return set(result.stdout.splitlines()[-1].split())


def list_imports(file):
    """Each name that is imported anywhere in `file`, also inside functions."""
    names = []
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names += [f"{'.' * node.level}{node.module}.{alias.name}" for alias in node.names]
    return names


@pytest.mark.parametrize("directory", ["src", "components", "pipelines"])
def test_imports_are_absolute(directory):
    files = list((ROOT / directory).rglob("*.py"))
    assert files
    assert [file for file in files if any(name[0] == "." for name in list_imports(file))] == []


def test_the_package_root_imports_only_the_library_and_on_use_the_local_runner():
    """The root is in no layer, so import-linter doesn't cover it."""
    forbidden = ("melaflow.cli.", "melaflow.pipelines.", "melaflow.components.")
    names = list_imports(ROOT / "src/melaflow/__init__.py")
    modules = {name.rpartition(".")[0] for name in names if f"{name}.".startswith(forbidden)}
    assert modules == {"melaflow.pipelines.local.api"}
    assert "kfp" not in list_loaded_packages("import melaflow.workflows.plan")


def test_help_loads_no_large_library():
    loaded = list_loaded_packages(
        "from melaflow.cli.app import app; app(['--help'], standalone_mode=False)"
    )
    assert "typer" in loaded
    assert not loaded & {*SLOW_PACKAGES, "numpy", "pandas", "kfp", "minio", "kubernetes"}


def test_the_runner_and_the_steps_without_a_network_load_no_torch():
    loaded = list_loaded_packages(
        "import melaflow.pipelines.local.runner, melaflow.workflows.plan, melaflow.dataset.ingest,"
        " melaflow.dataset.split, melaflow.registry.publish"
    )
    assert "pandas" in loaded
    assert not loaded & SLOW_PACKAGES
