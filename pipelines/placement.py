"""What each step requests from a cluster: cores, memory, a GPU, retries and access to MinIO."""

from typing import Any

from kfp import dsl, kubernetes

from melaflow.methods import METHOD_STEPS
from melaflow.specs import ResourceRequirements

PIPELINE_ROOT = "s3://melaflow/artifacts"
SECRET = "melaflow-minio"
SECRET_KEYS = ("MINIO_ACCESS_KEY", "MINIO_SECRET_KEY")
CONFIG_MAP = "melaflow"
CONFIG_KEYS = ("MINIO_ENDPOINT", "MELAFLOW_CACHE")

GPU_STEPS = {"fine-tune", "blend", "evaluate"}
GPU_STEPS |= {name for name, step in METHOD_STEPS.items() if step.uses_gpu}
# Memory requests are at least twice the peaks in docs/cluster.md, and limits allow for larger
# settings. A request of two cores would never be scheduled on a two-core node.
RESOURCE_REQUIREMENTS = {
    "check": ResourceRequirements(1, 1, 4),
    "ingest": ResourceRequirements(1, 2, 8),
    "external": ResourceRequirements(1, 2, 8),
    "split": ResourceRequirements(1, 1, 8),
    **{name: step.resources for name, step in METHOD_STEPS.items()},
    "fine-tune": ResourceRequirements(1, 6, 24, retries=3),
    "blend": ResourceRequirements(1, 5, 16, retries=3),
    "evaluate": ResourceRequirements(1, 4, 16, retries=3),
    # As evaluate, because it may score new test images with the champion.
    "publish": ResourceRequirements(1, 4, 16),
}


def configure_task_resources(task: dsl.PipelineTask, step: str) -> None:
    requirements = RESOURCE_REQUIREMENTS[step]
    task.set_cpu_request(str(requirements.cores))  # Without a limit, so that it may use idle cores.
    task.set_memory_request(f"{requirements.memory_gib}Gi")
    task.set_memory_limit(f"{requirements.memory_limit_gib}Gi")
    if requirements.retries:
        # Argo measures the maximum duration from the first attempt and makes it a retry's timeout,
        # so KFP's default of an hour would abort long training. No `policy`: backends up to 2.17
        # reject that field.
        task.set_retry(requirements.retries, backoff_duration="30s", backoff_max_duration="168h")
    # None omits `optional` from the spec. Backend 2.14 rejects that field, even when false.
    unset: Any = None
    kubernetes.use_secret_as_env(task, SECRET, {key: key for key in SECRET_KEYS}, unset)
    kubernetes.use_config_map_as_env(task, CONFIG_MAP, {key: key for key in CONFIG_KEYS}, unset)


def request_gpu(
    task: dsl.PipelineTask, gpus: Any, gpu_resource: Any, node_selector: Any, tolerations: Any
) -> None:
    """Takes pipeline parameters. `gpus` must be a string: KFP's driver ignores any other type."""
    task.set_accelerator_type(gpu_resource).set_accelerator_limit(gpus)
    # Without this, the compiler doesn't pass the two into a ParallelFor or an If.
    task.register_pipeline_channels([gpus, gpu_resource])
    kubernetes.add_node_selector_json(task, node_selector)
    kubernetes.add_toleration_json(task, tolerations)
