import pytest

from melaflow.sources.synthetic import generate_dataset
from tests.pipelines.workspace import Workspace


@pytest.fixture(scope="session")
def first_run(tmp_path_factory):
    """One whole run, called `first`, and its output. KFP would mangle each part of its path."""
    directory = (
        tmp_path_factory.mktemp("workspace") / "kfp-workspace" / """déjà vu's "python3" [red]"""
    )
    workspace = Workspace.create(directory)
    generate_dataset(directory / "external", lesions=20, seed=1)
    return workspace, workspace.run(
        "--name", "first", "-p", "promote=true", "-p", "external_data=external"
    )
