"""A real Kubernetes control plane on loopback ports. It has no kubelet, so no pod ever starts."""

import json
import secrets
import subprocess
import time

from kubernetes import client, config
from urllib3.exceptions import HTTPError

from tests.minio_server import find_free_port


def wait_until(condition, context=""):
    """The first true value that `condition` returns."""
    deadline = time.monotonic() + 120
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out after 120 s {context}"
        time.sleep(0.1)
    return result


class ControlPlane:
    def __init__(self, find_program, directory):
        self._find_program, self._directory, self._processes = find_program, directory, []
        self._port = find_free_port()
        self.host = f"https://127.0.0.1:{self._port}"
        self._certificate = directory / "certs" / "apiserver.crt"

    def start(self):
        directory, token = self._directory, secrets.token_hex(16)
        etcd, peer = (f"http://127.0.0.1:{find_free_port()}" for _ in range(2))
        (directory / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
        key = directory / "accounts.key"
        subprocess.run([self._find_program("openssl"), "genrsa", "-out", key, "2048"], check=True)
        self._start_process(
            "etcd",
            f"--data-dir={directory / 'etcd'}",
            f"--listen-client-urls={etcd}",
            f"--advertise-client-urls={etcd}",
            f"--listen-peer-urls={peer}",
            f"--initial-advertise-peer-urls={peer}",
            f"--initial-cluster=default={peer}",
            "--unsafe-no-fsync",
        )
        self._start_process(
            "kube-apiserver",
            f"--etcd-servers={etcd}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            f"--secure-port={self._port}",
            "--endpoint-reconciler-type=none",
            f"--cert-dir={self._certificate.parent}",
            f"--token-auth-file={directory / 'tokens.csv'}",
            "--authorization-mode=RBAC",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
            f"--service-account-issuer={self.host}",
            "--service-cluster-ip-range=10.96.0.0/24",
            # No controller runs to make default accounts or to lift a new node's taint.
            "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition",
        )
        wait_until(self._certificate.with_suffix(".key").exists)
        self.kubeconfig = self.write_kubeconfig(token)
        self.core = client.CoreV1Api(config.new_client_from_config(str(self.kubeconfig)))
        wait_until(self._is_ready)
        self._start_process(
            "kube-scheduler",
            f"--kubeconfig={self.kubeconfig}",
            "--secure-port=0",
            "--leader-elect=false",
        )

    def stop(self):
        for process in self._processes:
            process.kill()
            process.wait()

    def write_kubeconfig(self, token, host=None):
        path = self._directory / f"kubeconfig-{secrets.token_hex(4)}"
        cluster = {"server": host or self.host, "certificate-authority": str(self._certificate)}
        content = {
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
        }
        path.write_text(json.dumps(content))
        return path

    def kubectl(self, *arguments, text=None):
        options = [f"--kubeconfig={self.kubeconfig}", f"--cache-dir={self._directory / 'cache'}"]
        command = [self._find_program("kubectl"), *options, *arguments]
        return subprocess.run(command, input=text, capture_output=True, text=True)

    def add_node(self, name, *, gpus=0, labels=None, taints=(), memory="256Gi"):
        capacity = {"cpu": "64", "memory": memory, "pods": "110"}
        capacity |= {"nvidia.com/gpu": str(gpus)} if gpus else {}
        self.core.create_node(
            {
                "metadata": {"name": name, "labels": labels},
                "spec": {"taints": [{"key": key, "effect": "NoSchedule"} for key in taints]},
                "status": {"capacity": capacity, "allocatable": capacity},
            }
        )

    def _start_process(self, name, *arguments):
        with (self._directory / f"{name}.log").open("wb") as log:
            command = [self._find_program(name), *arguments]
            self._processes.append(subprocess.Popen(command, env={}, stdout=log, stderr=log))

    def _is_ready(self):
        assert all(each.poll() is None for each in self._processes), f"see {self._directory}/*.log"
        try:
            return self.core.api_client.call_api("/readyz", "GET", auth_settings=["BearerToken"])
        except (HTTPError, client.ApiException):
            return False
