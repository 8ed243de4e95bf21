"""Fixtures for all tests. No test uses the user's own cache, store or MinIO."""

import itertools
import os
import shutil
from pathlib import Path

import hypothesis
import pytest

from melaflow.store import open_store
from tests import samples
from tests.minio_server import MinioServer

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("seeded")

# The workers share the cores. This takes effect when torch is imported, here or in a subprocess.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")

SERVER_FIXTURES = {"minio_server", "control_plane", "browser"}
# These xdist groups start first, longest first, so that only short ones remain near the end.
LONG_GROUPS = ["pipelines", "own-workspace", "cluster", "registry", "sources", "model", "serving"]


def pytest_configure(config):
    # xdist would order the groups by their number of tests, which puts the longest tests last.
    config.option.loadscopereorder = False


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark the tests that need a server as slow, and keep a directory's tests on one worker."""
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        if SERVER_FIXTURES & set(item.fixturenames) or parameters.get("store") == "minio":
            item.add_marker(pytest.mark.slow)
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(item.path.parent.name))
    items.sort(key=_get_group_rank)


def _get_group_rank(item):
    [group] = item.get_closest_marker("xdist_group").args
    return LONG_GROUPS.index(group) if group in LONG_GROUPS else len(LONG_GROUPS)


@pytest.fixture(scope="session", autouse=True)
def _isolate_environment(tmp_path_factory):
    """Covers fixtures of a wider scope than one test."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("MINIO_", "AWS_", "KUBERNETES_SERVICE_", "MELAFLOW_STORE")):
                patch.delenv(name)
        patch.setenv("MELAFLOW_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def _isolate_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("MELAFLOW_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(scope="session")
def require_program():
    """`require_program(name)` returns its path. Without it the test is skipped, or fails in CI."""

    def find_program(name):
        path = shutil.which(name)
        if path is None:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not on PATH")
        return path

    return find_program


@pytest.fixture(scope="module")
def browser(require_program):
    from playwright.sync_api import sync_playwright

    path = require_program("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture(scope="session")
def shared_data():
    """The directory of real data sets beside the repository."""
    directory = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("the real data sets are not in ../shared/data")
    return directory


@pytest.fixture(scope="session")
def minio_server(require_program, tmp_path_factory):
    """One server for all tests. Fixtures of a wider scope apply its `env` themselves."""
    server = MinioServer(require_program("minio"), tmp_path_factory.mktemp("minio"))
    server.start()
    yield server
    server.kill()


@pytest.fixture
def minio(minio_server, monkeypatch):
    """The server, named in the environment. `minio.bucket()` creates an empty bucket."""
    for name, value in minio_server.env.items():
        monkeypatch.setenv(name, value)
    return minio_server


@pytest.fixture(params=["directory", "minio"])
def store(request, tmp_path):
    """An empty store of each kind."""
    if request.param == "minio":
        return open_store(f"{request.getfixturevalue('minio').bucket()}/store")
    return open_store(str(tmp_path / "store"))


@pytest.fixture
def source(tmp_path):
    """`source(files)` writes a data set and returns its directory."""
    return lambda files, name="clinic": samples.write_files(tmp_path / name, files)


@pytest.fixture
def read(tmp_path):
    """`read(*sources, **settings)` scans and ingests."""
    output_directories = (tmp_path / f"ingested{index}" for index in itertools.count())
    return lambda *sources, **settings: samples.ingest_sources(
        next(output_directories), *sources, **settings
    )
