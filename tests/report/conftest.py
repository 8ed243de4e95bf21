from types import SimpleNamespace

import pytest

from melaflow.form import Settings
from melaflow.registry.promotion import promote_run, release_hold
from melaflow.sources.synthetic import generate_dataset
from melaflow.store import open_store
from tests.evaluation.stub_model import copy_with_edit, publish_outputs, publish_stub


@pytest.fixture(scope="session")
def runs(tmp_path_factory):
    """A store with `first`, `worse` (same data, noisy scores) and `hostile` (markup in ids)."""
    directory = tmp_path_factory.mktemp("runs")
    data, store = directory / "data", directory / "store"
    generate_dataset(data, lesions=200)
    generate_dataset(directory / "external", lesions=12, seed=1)
    (directory / "external/images/SYN1_000001_0.jpg").rename(
        directory / "external/images/stray.jpg"
    )
    copy_with_edit(
        directory / "external", directory / "naevi", lambda rows: rows[rows.dx == "nv"].iloc[1:]
    )

    text = "<img src=x onerror=alert(1)> [red]|*a*"
    hostile = copy_with_edit(
        data,
        directory / "hostile data",
        lambda rows: rows.assign(image_id=text + rows.image_id, site=text, source=text)[1:],
    )
    for file in [*(hostile / "images").iterdir(), *(hostile / "masks").iterdir()]:
        file.rename(file.with_name(text + file.name))

    return SimpleNamespace(
        directory=directory,
        data=data,
        store=store,
        text=text,
        model=publish_stub(directory / "first", data, store, "first", external=directory / "naevi"),
        worse=publish_stub(
            directory / "worse", data, store, "worse", noise=8, overrides={"seed": 2}
        ),
        hostile=publish_stub(
            directory / "hostile",
            hostile,
            store,
            "hostile",
            noise=3,
            overrides={"deciding_source": text},
        ),
    )


@pytest.fixture(scope="session")
def gated_store(runs):
    """A run for each verdict of the real gate, named after it. The champion is `promoted`.

    `short` has the outputs of `worse`, and was the first champion. The others but `rejected` have
    those of `first`.
    """
    store = runs.directory / "gated store"
    floors = {"promote": True, "min_auc": 0, "min_sensitivity": 0, "min_melanomas": 10}

    def publish_as(name, outputs, **overrides):
        settings = Settings.parse({"store": str(store), "run_name": name, **floors, **overrides})
        publish_outputs(runs.directory / outputs, settings)

    publish_as("short", "worse")
    promote_run(open_store(str(store)), "short")
    publish_as("held", "first")
    release_hold(open_store(str(store)))
    publish_as("promoted", "first")
    publish_as("rejected", "worse")
    publish_as("inconclusive", "first", min_melanomas=1000)
    publish_as("unchallenged", "first", promote=False)
    return store
