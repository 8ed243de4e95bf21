"""No command's output option writes into a store's own files."""

import shutil

import pytest
from typer.testing import CliRunner

from melaflow.cli.app import app
from melaflow.errors import Refusal
from melaflow.store.protected_paths import refuse_protected_path


def read_tree(root):
    return {path: path.is_file() and path.read_bytes() for path in root.rglob("*")}


@pytest.mark.parametrize(
    "arguments",
    [
        ["predict", "images", "--overwrite", "--out"],
        ["predict", "images", "--overlays"],
        ["compare", "a", "b", "--overwrite", "--out"],
        ["evaluate", "--data", "images", "--overwrite", "--out"],
        ["compile", "--overwrite", "--out"],
        ["export", "--store", "store", "--out"],
        ["fetch", "isic2018", "--mirror", "http://", "--out"],
    ],
    ids=" ".join,
)
def test_no_option_writes_into_a_store(directory_store, jobs, tmp_path, monkeypatch, arguments):
    jobs.good.publish(directory_store, "a")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "directory-link").symlink_to(directory_store.get_path("runs/a/model"))
    (tmp_path / "file-link").symlink_to(directory_store.get_path("runs/a/report.html"))
    before = read_tree(tmp_path)
    keys = ["runs/a/report.html", "runs/new/file", "champion.json", "keys/new", ".melaflow/lock"]
    links = ["file-link", "directory-link/new", "directory-link/../new"]
    for path in (*(f"store/{key}" for key in keys), *links):
        result = CliRunner().invoke(app, [*arguments, path])
        assert result.exit_code == 1
        assert "part of a store" in result.stderr
    assert read_tree(tmp_path) == before


def test_a_store_copied_without_hidden_files_is_still_protected(directory_store, jobs, tmp_path):
    jobs.good.publish(directory_store, "a")
    shutil.copytree(directory_store.get_path("runs"), tmp_path / "copy" / "runs")
    shutil.copytree(directory_store.get_path("runs/a"), tmp_path / "single-run")
    for path in ("copy/champion.json", "copy/runs/b", "single-run/report.html"):
        with pytest.raises(Refusal, match="part of a store"):
            refuse_protected_path(tmp_path / path, "--out")


def test_other_paths_are_allowed(directory_store, jobs, tmp_path):
    jobs.good.publish(directory_store, "a")
    (tmp_path / "runs" / "1").mkdir(parents=True)
    (tmp_path / "runs" / "1" / "run.json").write_text('{"status": "from another tool"}')
    for path in ("store/scores.csv", "runs/1/scores.csv", "champion.json"):
        refuse_protected_path(tmp_path / path, "--out")
