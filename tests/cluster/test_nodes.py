"""The GPUs and drivers that `doctor` recognizes from a node's metadata."""

import pytest
from kubernetes.client import V1Node, V1NodeSpec, V1NodeStatus, V1ObjectMeta

from melaflow.errors import Refusal
from melaflow.pipelines.cluster.nodes import check_nodes
from melaflow.settings import PlacementSettings

INSTANCE_TYPE = "node.kubernetes.io/instance-type"


def check_node(cuda_version=13, **metadata):
    allocatable = {"cpu": "16", "memory": "64Gi", "nvidia.com/gpu": "1"}
    node = V1Node(
        metadata=V1ObjectMeta(name="node", **metadata),
        spec=V1NodeSpec(),
        status=V1NodeStatus(allocatable=allocatable),
    )
    return check_nodes([node], PlacementSettings(), cuda_version)


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ({"nvidia.com/gpu.compute.major": "7", "nvidia.com/gpu.compute.minor": "0"}, "GPU sm_70"),
        ({"nvidia.com/gpu.product": "Tesla-V100S-PCIE-32GB"}, "GPU Tesla-V100S"),
        ({"cloud.google.com/gke-accelerator": "nvidia-tesla-p100"}, "GPU nvidia-tesla-p100"),
        ({"eks.amazonaws.com/instance-gpu-name": "v100"}, "GPU v100"),
        ({"karpenter.k8s.aws/instance-gpu-name": "m60"}, "GPU m60"),
        ({INSTANCE_TYPE: "p3.2xlarge"}, "GPU V100"),
        ({"nvidia.com/cuda.driver-version.major": "570"}, "driver 570. Version 580"),
        ({"nvidia.com/cuda.driver.major": "535"}, "driver 535"),
    ],
)
def test_an_unsupported_gpu_or_driver_is_named(labels, expected):
    with pytest.raises(Refusal, match=expected):
        check_node(labels=labels)


def test_cuda_12_is_offered_only_where_it_works():
    v100 = {INSTANCE_TYPE: "p3.2xlarge", "nvidia.com/cuda.driver.major": "535"}
    with pytest.raises(Refusal, match="--cuda 12"):
        check_node(labels=v100)
    assert check_node(12, labels=v100)
    for cuda_version in (12, 13):
        with pytest.raises(Refusal, match="GPU K80") as raised:
            check_node(cuda_version, labels={INSTANCE_TYPE: "p2.xlarge"})
        assert "--cuda 12" not in str(raised.value)


def test_gke_reports_the_driver_in_an_annotation():
    with pytest.raises(Refusal, match="driver 535"):
        check_node(annotations={"cloud.google.com/cuda.driver-version.major": "535"})


@pytest.mark.parametrize(
    "labels",
    [
        None,
        {"nvidia.com/gpu.compute.major": "7", "nvidia.com/gpu.compute.minor": "5"},
        {"nvidia.com/gpu.compute.major": "10", "nvidia.com/gpu.compute.minor": "0"},
        {"cloud.google.com/gke-accelerator": "nvidia-tesla-t4"},
        {INSTANCE_TYPE: "p4d.24xlarge"},
        {"nvidia.com/cuda.driver-version.major": "580"},
        {"nvidia.com/cuda.driver-version.major": "unknown"},
    ],
)
def test_a_supported_or_unlabelled_gpu_passes(labels):
    assert "1 of 1 GPU nodes" in check_node(labels=labels)
