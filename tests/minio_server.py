"""A real MinIO server on a loopback port."""

import os
import secrets
import socket
import subprocess
import time
import uuid

import urllib3
from minio import Minio


def find_free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


class MinioServer:
    def __init__(self, program, directory):
        self.address = f"127.0.0.1:{find_free_port()}"
        self.endpoint = f"http://{self.address}"
        self.access_key = "melaflow-tests"
        self.secret_key = secrets.token_hex(16)
        self.client = Minio(self.address, self.access_key, self.secret_key, secure=False)
        self.env = {
            "MINIO_ENDPOINT": self.endpoint,
            "MINIO_ACCESS_KEY": self.access_key,
            "MINIO_SECRET_KEY": self.secret_key,
        }
        self._directory = directory
        self._command = [
            program,
            "server",
            directory / "data",
            "--address",
            self.address,
            "--quiet",
        ]

    def start(self):
        env = {
            "PATH": os.environ["PATH"],
            "HOME": str(self._directory),
            "MINIO_ROOT_USER": self.access_key,
            "MINIO_ROOT_PASSWORD": self.secret_key,
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
            "MINIO_CALLHOME_ENABLE": "off",
        }
        log = self._directory / "minio.log"
        with log.open("ab") as output:
            self._process = subprocess.Popen(self._command, env=env, stdout=output, stderr=output)
        deadline = time.monotonic() + 120
        while not self._is_ready():
            if self._process.poll() is not None or time.monotonic() > deadline:
                self.kill()
                raise RuntimeError(f"MinIO didn't start: {log.read_text()}")
            time.sleep(0.05)

    def _is_ready(self):
        try:
            url = f"{self.endpoint}/minio/health/cluster"
            return urllib3.request("GET", url, retries=False, timeout=5).status == 200
        except urllib3.exceptions.HTTPError:
            return False

    def is_running(self):
        return self._process.poll() is None

    def kill(self):
        self._process.kill()
        self._process.wait()

    def bucket(self, name=None):
        """Create an empty bucket and return its s3:// location."""
        name = name or f"test-{uuid.uuid4().hex[:12]}"
        self.client.make_bucket(name)
        return f"s3://{name}"
