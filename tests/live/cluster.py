"""The cluster that the environment names, driven through the real command."""

import json
import os
import shlex
import subprocess
import sys
import time
import uuid
from pathlib import Path

from kubernetes import client, config

from melaflow.pipelines.cluster.server import Server
from melaflow.store import open_store

COMMAND = Path(sys.executable).with_name("melaflow")
# Long enough for a cluster to add a node and pull the image.
TIMEOUT_SECONDS = 3600
TINY_SETTINGS = {
    "methods": ["covd"],
    "weights": "none",
    "image_size": 64,
    "batch_size": 16,
    "views": 1,
    "covd_backbones": ["test_resnet"],
    "covd_epochs": 4,
    "min_auc": 0,
    "min_sensitivity": 0,
    "min_specificity": 0,
    "min_melanomas": 1,
}


def wait_until(condition, timeout_seconds=TIMEOUT_SECONDS):
    """The first truthy result of `condition`."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out after {timeout_seconds} s"
        time.sleep(2)
    return result


class Cluster:
    """Keeps its data and stores under a prefix of its own, which `close` deletes."""

    def __init__(self, directory):
        self.name = f"acceptance-{uuid.uuid4().hex[:8]}"
        self.location = f"s3://melaflow/{self.name}"
        self.namespace = os.environ.get("KF_PIPELINES_NAMESPACE", "kubeflow")
        host, token = os.environ["KF_PIPELINES_ENDPOINT"], os.environ.get("KF_PIPELINES_TOKEN", "")
        path = os.environ.get("KF_PIPELINES_SA_TOKEN_PATH")
        self.kfp = Server(host, self.namespace, token, None, Path(path) if path else None).client
        self.core = client.CoreV1Api(config.new_client_from_config())
        self.preset = directory / "tiny.yaml"
        self.preset.write_text(json.dumps(TINY_SETTINGS))
        self.settings = shlex.split(os.environ.get("SETTINGS", ""))
        self._run_ids = []

    def run_command(self, *arguments):
        result = subprocess.run([COMMAND, *map(str, arguments)], capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def push_data(self, directory, name):
        self.run_command("push", directory, f"{self.location}/{name}", "--overwrite")
        return f"{self.location}/{name}"

    def start(self, command, data, store, *arguments):
        """Run `submit` or `schedule`, and return the id of what it created."""
        locations = ["--data", data, "--store", f"{self.location}/{store}"]
        options = ["--preset", self.preset, *locations, *self.settings, *arguments]
        created_id = self.run_command(command, *options).strip().rpartition("/")[2]
        self._run_ids += [created_id] if command == "submit" else []
        return created_id

    def submit_run(self, data, *arguments):
        return self.start("submit", data, "store", *arguments)

    def get_final_state(self, run_id):
        """None while the run goes on."""
        state = self.kfp.get_run(run_id).state
        return state if state in ("SUCCEEDED", "FAILED", "CANCELED") else None

    def wait_for_success(self, run_id):
        state = wait_until(lambda: self.get_final_state(run_id))
        failed = [pod for pod in self.list_pods(run_id) if pod.status.phase == "Failed"]
        assert state == "SUCCEEDED", [self.read_log(pod)[-2000:] for pod in failed]

    def list_pods(self, run_id):
        selector = f"pipeline/runid={run_id}"
        pods = self.core.list_namespaced_pod(self.namespace, label_selector=selector).items
        return sorted(pods, key=lambda pod: pod.metadata.creation_timestamp)

    def list_step_pods(self, run_id):
        """(function, pod) of each step that was started. KFP's driver pods are omitted."""
        steps = []
        for pod in self.list_pods(run_id):
            arguments = get_main_container(pod).args or []
            if "--function_to_execute" in arguments:
                steps.append((arguments[arguments.index("--function_to_execute") + 1], pod))
        return steps

    def list_steps(self, run_id):
        return [function for function, _ in self.list_step_pods(run_id)]

    def wait_for_training_pod(self, run_id):
        def find_pod():
            pods = [pod for name, pod in self.list_step_pods(run_id) if name == "run_method_step"]
            assert pods or not self.get_final_state(run_id), "the run ended without training"
            return pods and pods[-1]

        return wait_until(find_pod)

    def read_log(self, pod):
        return self.core.read_namespaced_pod_log(
            pod.metadata.name, self.namespace, container="main"
        )

    def scale_minio(self, replica_count):
        client.AppsV1Api(self.core.api_client).patch_namespaced_stateful_set_scale(
            "melaflow-minio", self.namespace, {"spec": {"replicas": replica_count}}
        )

    def close(self):
        for run_id in self._run_ids:
            if not self.get_final_state(run_id):
                self.kfp.terminate_run(run_id)
        store = open_store(self.location)
        for key in list(store.list()):
            store.delete(key)


def get_main_container(pod):
    return next(container for container in pod.spec.containers if container.name == "main")
