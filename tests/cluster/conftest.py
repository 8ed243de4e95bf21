import os
from pathlib import Path

import pytest

from tests.cluster.control_plane import ControlPlane
from tests.cluster.fake_kfp_server import FakeKfpServer


@pytest.fixture(scope="session", autouse=True)
def _no_real_cluster(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith("KF_PIPELINES_") or name == "MELAFLOW_IMAGE":
                patch.delenv(name)
        patch.setattr("kfp.Client._LOCAL_KFP_CONTEXT", str(tmp_path_factory.mktemp("kfp") / "none"))
        yield


@pytest.fixture(scope="session")
def repository():
    return Path(__file__).resolve().parents[2]


@pytest.fixture(scope="session")
def control_plane(require_program, tmp_path_factory):
    for program in ("etcd", "kube-apiserver", "kube-scheduler", "kubectl", "openssl"):
        require_program(program)
    plane = ControlPlane(require_program, tmp_path_factory.mktemp("kubernetes"))
    try:
        plane.start()
        yield plane
    finally:
        plane.stop()


@pytest.fixture
def kubernetes(control_plane):
    """The control plane, without nodes."""
    control_plane.core.delete_collection_node()
    return control_plane


@pytest.fixture
def kfp_server():
    fake = FakeKfpServer()
    yield fake
    fake.close()
