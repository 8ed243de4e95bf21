"""Which of a cluster's nodes can run which steps: placement, and the GPU's compatibility."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from kubernetes.client import V1Node, V1Taint
from kubernetes.utils import parse_quantity

from melaflow.errors import Refusal
from melaflow.pipelines.placement import GPU_STEPS, RESOURCE_REQUIREMENTS
from melaflow.settings import PlacementSettings
from melaflow.training import cuda_support

_MAX_LISTED_NODES = 5
_DRIVER_KEYS = (
    "nvidia.com/cuda.driver-version.major",  # GPU feature discovery
    "nvidia.com/cuda.driver.major",  # its older releases
    "cloud.google.com/cuda.driver-version.major",  # an annotation on GKE
)
_GPU_MODEL_LABELS = (
    "nvidia.com/gpu.product",
    "cloud.google.com/gke-accelerator",
    "eks.amazonaws.com/instance-gpu-name",
    "karpenter.k8s.aws/instance-gpu-name",
    "k8s.amazonaws.com/accelerator",
)
# Older data-centre GPUs, for nodes without a compute capability label.
_MODEL_CAPABILITIES = {
    "k80": (3, 7),
    "m40": (5, 2),
    "m60": (5, 2),
    "p100": (6, 0),
    "p4": (6, 1),
    "p40": (6, 1),
    "v100": (7, 0),
    "v100s": (7, 0),
}
_EC2_FAMILY_MODELS = {"p2": "K80", "g3": "M60", "g3s": "M60", "p3": "V100", "p3dn": "V100"}


def check_nodes(nodes: Sequence[V1Node], settings: PlacementSettings, cuda_version: int) -> str:
    """Describe the usable nodes, or raise Refusal with the cause for each group of steps.

    `cuda_version` is the major CUDA version of the image's torch.
    """
    results, passed = [], True
    for check in (
        lambda: _check_training_nodes(nodes, settings, cuda_version),
        lambda: _check_cpu_step_nodes(nodes),
    ):
        try:
            results.append(check())
        except Refusal as refusal:
            results.append(str(refusal))
            passed = False
    if not passed:
        raise Refusal("\n".join(results))
    return "\n".join(results)


def _check_training_nodes(
    nodes: Sequence[V1Node], settings: PlacementSettings, cuda_version: int
) -> str:
    kind, uses_gpu = "node", settings.gpus != "0"
    if uses_gpu:
        kind = "GPU node"
        nodes = [node for node in nodes if _get_allocatable(node, settings.gpu_resource)]
        if not nodes:
            raise Refusal(
                f"No node offers {settings.gpu_resource}. Install the GPU's device plugin, set "
                "gpu_resource, or train on CPUs with -p gpus=0. (A pool that has scaled to "
                "zero looks the same.)"
            )
    problems = {node.metadata.name: _find_training_problem(node, settings) for node in nodes}
    usable = [node for node in nodes if not problems[node.metadata.name]]
    if not usable:
        raise Refusal(_format_problems(f"No {kind} can run training.", problems))
    if uses_gpu and settings.gpu_resource.startswith("nvidia.com/"):
        # The scheduler treats all GPUs alike, so one unsupported node is enough to fail a run.
        problems = {node.metadata.name: _find_gpu_problem(node, cuda_version) for node in usable}
        if any(problems.values()):
            heading = (
                f"Training may be scheduled on a GPU that torch's CUDA {cuda_version} build can't "
                "use. Select other nodes with node_selector, or upgrade these."
            )
            if not any(_find_gpu_problem(node, 12) for node in usable):
                heading += (
                    f" Or build the image with TORCH_INDEX_URL={cuda_support.CUDA_12_INDEX_URL}"
                    ", and run doctor with --cuda 12."
                )
            raise Refusal(_format_problems(heading, problems))
    name = usable[0].metadata.name
    return f"{len(usable)} of {len(nodes)} {kind}s can run training, such as {name}."


def _check_cpu_step_nodes(nodes: Sequence[V1Node]) -> str:
    """Steps without a network, and KFP's driver pods, have no tolerations or node selector."""
    steps = [step for step in RESOURCE_REQUIREMENTS if step not in GPU_STEPS]
    problems = {}
    for node in nodes:
        taint = _find_untolerated_taint(node, [])
        problems[node.metadata.name] = (
            _find_cordon_problem(node)
            or (f"has the taint {_format_taint(taint)}." if taint else "")
            or _find_capacity_problem(node, steps)
        )
    if usable := [name for name, problem in problems.items() if not problem]:
        return f"{len(usable)} of {len(nodes)} nodes can run the other steps, such as {usable[0]}."
    heading = (
        "No node can run check, ingest, split, publish or KFP's driver pods, to which tolerations "
        "doesn't apply. Add a node without taints, or remove one node's taints."
    )
    raise Refusal(_format_problems(heading, problems))


def _format_problems(heading: str, problems: Mapping[str, str]) -> str:
    lines = [f"{name} {problem}" for name, problem in problems.items() if problem]
    return "\n".join([heading, *lines[:_MAX_LISTED_NODES]])


def _find_training_problem(node: V1Node, settings: PlacementSettings) -> str:
    """Why a training step can't be scheduled on `node`, or an empty string."""
    if problem := _find_cordon_problem(node):
        return problem
    for label, value in settings.node_selector.items():
        if (node.metadata.labels or {}).get(label) != value:
            return f"lacks the label {label}={value}. Add it, or change node_selector."
    if taint := _find_untolerated_taint(node, settings.tolerations):
        return (
            f"has the taint {_format_taint(taint)}. Add "
            f'{{"key": "{taint.key}", "operator": "Exists"}} to tolerations.'
        )
    return _find_capacity_problem(node, list(GPU_STEPS))


def _find_cordon_problem(node: V1Node) -> str:
    if node.spec.unschedulable:
        return f"is cordoned. Run `kubectl uncordon {node.metadata.name}`."
    return ""


def _find_capacity_problem(node: V1Node, steps: Sequence[str]) -> str:
    cores = max(RESOURCE_REQUIREMENTS[step].cores for step in steps)
    memory_gib = max(RESOURCE_REQUIREMENTS[step].memory_gib for step in steps)
    if _get_allocatable(node, "cpu") < cores or _get_allocatable(node, "memory") < memory_gib << 30:
        return f"has less than {cores} cores and {memory_gib} GiB for pods. Use a larger node."
    return ""


def _find_gpu_problem(node: V1Node, cuda_version: int) -> str:
    """An empty string if the GPU and its driver are supported, or if no label describes them."""
    labels = (node.metadata.annotations or {}) | (node.metadata.labels or {})
    model = next((labels[key] for key in _GPU_MODEL_LABELS if labels.get(key)), "")
    family, dot, _ = labels.get("node.kubernetes.io/instance-type", "").partition(".")
    if not model and dot:
        model = _EC2_FAMILY_MODELS.get(family, "")

    major, minor = (labels.get(f"nvidia.com/gpu.compute.{part}", "") for part in ("major", "minor"))
    capability: tuple[int, int] | None
    if major.isdecimal() and minor.isdecimal():
        capability = (int(major), int(minor))
    else:
        words = re.findall(r"[a-z0-9]+", model.lower())
        capability = next(filter(None, map(_MODEL_CAPABILITIES.get, words)), None)
    min_capability = cuda_support.MIN_COMPUTE_CAPABILITIES[cuda_version]
    if capability and capability < min_capability:
        return (
            f"has the GPU {model or f'sm_{major}{minor}'}. Compute capability "
            f"{min_capability[0]}.{min_capability[1]} or later is required."
        )

    driver = next((labels[key] for key in _DRIVER_KEYS if key in labels), "")
    min_driver = cuda_support.MIN_DRIVER_VERSIONS[cuda_version]
    if driver.isdecimal() and int(driver) < min_driver:
        return f"has NVIDIA driver {driver}. Version {min_driver} or later is required."
    return ""


def _get_allocatable(node: V1Node, resource: str) -> float:
    return float(parse_quantity((node.status.allocatable or {}).get(resource, 0)))


def _format_taint(taint: V1Taint) -> str:
    return f"{taint.key}={taint.value or ''}:{taint.effect}"


def _find_untolerated_taint(node: V1Node, tolerations: Sequence[dict[str, Any]]) -> V1Taint | None:
    for taint in node.spec.taints or []:
        tolerated = any(_tolerates_taint(each, taint) for each in tolerations)
        if taint.effect != "PreferNoSchedule" and not tolerated:
            return taint
    return None


def _tolerates_taint(toleration: dict[str, Any], taint: V1Taint) -> bool:
    return (
        toleration.get("key", "") in ("", taint.key)
        and toleration.get("effect", "") in ("", taint.effect)
        and (
            toleration.get("operator") == "Exists"
            or toleration.get("value", "") == (taint.value or "")
        )
    )
