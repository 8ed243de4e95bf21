"""Checks that a cluster has what the pipeline needs, and gives the remedy for each failure."""

import base64
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal
from urllib.parse import urlsplit

import urllib3
import yaml
from kubernetes import client, config

from melaflow.errors import Refusal
from melaflow.form import Settings
from melaflow.pipelines.cluster import nodes
from melaflow.pipelines.cluster.launcher import Provider, normalize_origin, resolve_provider
from melaflow.pipelines.cluster.server import TIMEOUT_SECONDS, Health, Server
from melaflow.pipelines.placement import CONFIG_KEYS, CONFIG_MAP, PIPELINE_ROOT, SECRET, SECRET_KEYS
from melaflow.store.bucket import BucketStore
from melaflow.store.connection import Connection

_APPLY = "Apply an overlay to this namespace: `kubectl apply -k manifests/overlays/NAME`."
_UI = "ml-pipeline-ui"
# Reads a profile's artifacts on behalf of a multi-user UI.
_ARTIFACT_PROXY = "ml-pipeline-ui-artifact"
_ALLOWLIST = "ALLOWED_ARTIFACT_ENDPOINTS"
_FIRST_RELEASE_WITH_ALLOWLIST = (2, 18)
_INSTALL_CONFIG = "KFP's ConfigMap pipeline-install-config"


@dataclass(frozen=True)
class CheckResult:
    """`text` is the result or, on a failure, the cause and the remedy."""

    subject: str
    status: Literal["ok", "FAILED", "skipped"]
    text: str


class _CheckSkippedError(Exception):
    """The check can neither pass nor fail. The message gives the cause."""


def check_cluster(
    server: Server,
    settings: Settings,
    kubeconfig: Path | None,
    context: str | None,
    cuda_version: int,
) -> Iterator[CheckResult]:
    """Run every check, even after a failure."""
    try:
        api = config.new_client_from_config(kubeconfig and str(kubeconfig), context)
    except (config.ConfigException, yaml.YAMLError) as error:
        raise Refusal(f"Can't load a kubeconfig: {error} Give --kubeconfig or --context.") from None
    cluster = _Cluster(client.CoreV1Api(api), server.namespace, settings)
    health = None

    def check_kfp() -> str:
        nonlocal health
        health = server.check_health()
        return f"Version {health.version} at {server.host}."

    checks = {
        "KFP": check_kfp,
        "Nodes": lambda: cluster.check_nodes(cuda_version),
        "Secret": cluster.check_secret,
        "Launcher": cluster.check_launcher,
        "Bucket": cluster.check_bucket,
        "UI": lambda: cluster.check_ui(health),
    }
    for subject, check in checks.items():
        try:
            yield CheckResult(subject, "ok", check())
        except Refusal as refusal:
            yield CheckResult(subject, "FAILED", str(refusal))
        except _CheckSkippedError as cause:
            yield CheckResult(subject, "skipped", str(cause))


@dataclass(frozen=True)
class _Cluster:
    api: client.CoreV1Api
    namespace: str
    settings: Settings

    def check_nodes(self, cuda_version: int) -> str:
        with self._translate_errors("nodes"):
            listed = self.api.list_node(_request_timeout=TIMEOUT_SECONDS)
        return nodes.check_nodes(listed.items, self.settings, cuda_version)

    def check_secret(self) -> str:
        self._read_credentials()
        return f"{SECRET} has {' and '.join(SECRET_KEYS)}."

    def check_launcher(self) -> str:
        """KFP's artifacts must go to the same MinIO as the steps' own files."""
        endpoint = self._read_config_map(CONFIG_MAP, CONFIG_KEYS)["MINIO_ENDPOINT"]
        provider = self._read_provider()
        kfp_endpoint, no_tls, secret = provider.endpoint, provider.disable_ssl, provider.secret_ref
        host, step_host = (address.rpartition("://")[2] for address in (kfp_endpoint, endpoint))
        if (host, no_tls) != (step_host, endpoint.startswith("http://")):
            raise Refusal(
                f"kfp-launcher names {kfp_endpoint} with disableSSL {str(no_tls).lower()}, but "
                f"{CONFIG_MAP} names {endpoint}. Make them agree in your overlay."
            )
        access_key, secret_key = SECRET_KEYS
        if secret != {"secretName": SECRET, "accessKeyKey": access_key, "secretKeyKey": secret_key}:
            raise Refusal(f"kfp-launcher doesn't take its keys from the Secret {SECRET}. {_APPLY}")
        return f"Artifacts go to {PIPELINE_ROOT} at {endpoint}."

    def check_bucket(self) -> str:
        """The Secret's keys must be able to write the store, the cache and KFP's artifacts."""
        values = self._read_config_map(CONFIG_MAP, CONFIG_KEYS)
        endpoint = os.environ.get("MINIO_ENDPOINT") or values["MINIO_ENDPOINT"]
        connection = Connection(endpoint, *self._read_credentials())
        locations = [self.settings.store, values["MELAFLOW_CACHE"], PIPELINE_ROOT]
        for location in locations:
            if not location.startswith("s3://"):
                raise Refusal(f"{location} would be lost with its pod. Use an s3:// location.")
            try:
                BucketStore(location, connection).check_writable()
            except Refusal as refusal:
                raise Refusal(
                    f"{refusal}\nThe keys are those in the Secret {SECRET}. From outside the "
                    "cluster, forward MinIO's port and set MINIO_ENDPOINT to it."
                ) from None
        return f"The Secret's keys can write to {', '.join(locations)} at {endpoint}."

    def check_ui(self, health: Health | None) -> str:
        """The UI fetches the report itself, from the launcher's endpoint with the Secret's keys."""
        if health is None:
            raise _CheckSkippedError("The KFP check must pass first.")
        try:
            origin = self._read_provider().origin
        except Refusal:
            raise _CheckSkippedError("The Launcher check must pass first.") from None
        name = _ARTIFACT_PROXY if health.multi_user else _UI
        pod = self._find_pod_spec(name)
        if pod is None and health.multi_user:
            return self._check_shared_ui(origin)
        if pod is None:
            raise _CheckSkippedError(f"The namespace {self.namespace} has no Deployment {name}.")

        account = pod.service_account_name or "default"
        if not self._can_read_secret(self.namespace, account):
            raise Refusal(
                f"{name} can't show the report: its service account may not read the Secret "
                f"{SECRET}. Run `kubectl -n {self.namespace} create role melaflow-ui --verb=get "
                f"--resource=secrets --resource-name={SECRET}` and `kubectl -n {self.namespace} "
                "create rolebinding melaflow-ui --role=melaflow-ui "
                f"--serviceaccount={self.namespace}:{account}`."
            )
        if not self._allows_origin(pod, origin, health):
            raise Refusal(
                f"{name} can't show the report: {_ALLOWLIST} lacks {origin}. Add it in "
                f"{_INSTALL_CONFIG}, and restart KFP's Deployments that read it."
            )
        return f"{name} may read the report from {origin}."

    def _check_shared_ui(self, origin: str) -> str:
        """Without the proxy, only a multi-user UI older than 2.17 may read a profile's Secret."""
        # A host name without a domain resolves only in its own namespace.
        if "." in (urlsplit(origin).hostname or "") and self._can_read_secret("kubeflow", _UI):
            return f"{_UI} may read the report from {origin}."
        raise Refusal(
            f"A multi-user UI can't show the report without the Deployment {_ARTIFACT_PROXY} in "
            f'{self.namespace}. Set ARTIFACTS_PROXY_ENABLED to "true" in {_INSTALL_CONFIG}, and '
            f"restart {_UI} and kubeflow-pipelines-profile-controller. Runs succeed without it, "
            "and the report is also in the store."
        )

    def _allows_origin(self, pod: client.V1PodSpec, origin: str, health: Health) -> bool:
        variables = {
            each.name: each for container in pod.containers for each in container.env or []
        }
        if health.release is None:
            has_allowlist = _ALLOWLIST in variables
        else:
            has_allowlist = health.release >= _FIRST_RELEASE_WITH_ALLOWLIST
        if not has_allowlist:
            return True
        # The UI also trusts the S3 endpoint that it is configured with, by default any of AWS's.
        configured = self._resolve_variable(variables.get("AWS_S3_ENDPOINT")) or "s3.amazonaws.com"
        host = urlsplit(origin).hostname or ""
        if host == configured or all(
            each.endswith(".amazonaws.com") for each in (host, configured)
        ):
            return True
        allowed = self._resolve_variable(variables.get(_ALLOWLIST)).split(",")
        return origin in {normalize_origin(each) for each in allowed}

    def _resolve_variable(self, variable: client.V1EnvVar | None) -> str:
        """The literal value of a container's variable, or that of the ConfigMap key it names."""
        if variable is None:
            return ""
        if reference := variable.value_from and variable.value_from.config_map_key_ref:
            return self._read_config_map(reference.name, ()).get(reference.key, "")
        return variable.value or ""

    def _find_pod_spec(self, deployment: str) -> client.V1PodSpec | None:
        read = client.AppsV1Api(self.api.api_client).read_namespaced_deployment
        with self._translate_errors(f"Deployment {deployment} in the namespace {self.namespace}"):
            try:
                found = read(deployment, self.namespace, _request_timeout=TIMEOUT_SECONDS)
            except client.ApiException as error:
                if error.status == 404:
                    return None
                raise
        return found.spec.template.spec

    def _can_read_secret(self, account_namespace: str, account: str) -> bool:
        secret = {"namespace": self.namespace, "resource": "secrets", "name": SECRET}
        request = {
            "user": f"system:serviceaccount:{account_namespace}:{account}",
            "groups": [
                "system:authenticated",
                "system:serviceaccounts",
                f"system:serviceaccounts:{account_namespace}",
            ],
            "resourceAttributes": secret | {"verb": "get"},
        }
        authorization = client.AuthorizationV1Api(self.api.api_client)
        with self._translate_errors(f"access reviews in the namespace {self.namespace}"):
            review = authorization.create_namespaced_local_subject_access_review(
                self.namespace, {"spec": request}, _request_timeout=TIMEOUT_SECONDS
            )
        return bool(review.status.allowed)

    def _read_provider(self) -> Provider:
        providers = self._read_config_map("kfp-launcher", ("providers",))["providers"]
        provider = resolve_provider(providers, PIPELINE_ROOT)
        if provider is None or not provider.endpoint:
            raise Refusal(f"kfp-launcher has no complete provider for {PIPELINE_ROOT}. {_APPLY}")
        return provider

    def _read_credentials(self) -> list[str]:
        keys = " ".join(f"--from-literal={key}=..." for key in SECRET_KEYS)
        remedy = f"Create it: `kubectl -n {self.namespace} create secret generic {SECRET} {keys}`."
        data = self._read_data("Secret", SECRET, SECRET_KEYS, remedy)
        values = [base64.b64decode(data[key]).decode(errors="replace") for key in SECRET_KEYS]
        if any(value != value.strip() for value in values):
            raise Refusal(f"A key in the Secret {SECRET} has a line break or space. {remedy}")
        return values

    def _read_config_map(self, name: str, keys: Sequence[str]) -> dict[str, str]:
        return self._read_data("ConfigMap", name, keys, _APPLY)

    def _read_data(self, kind: str, name: str, keys: Sequence[str], remedy: str) -> dict[str, str]:
        api = self.api
        read = api.read_namespaced_secret if kind == "Secret" else api.read_namespaced_config_map
        description = f"{kind} {name} in the namespace {self.namespace}"
        with self._translate_errors(description, remedy):
            data = read(name, self.namespace, _request_timeout=TIMEOUT_SECONDS).data or {}
        if missing := [key for key in keys if not data.get(key)]:
            raise Refusal(f"The {description} lacks {' and '.join(missing)}. {remedy}")
        return dict(data)

    @contextmanager
    def _translate_errors(self, description: str, remedy: str = "") -> Iterator[None]:
        host = self.api.api_client.configuration.host
        try:
            yield
        except client.ApiException as error:
            if error.status == 404:
                raise Refusal(f"There is no {description}. {remedy}") from None
            raise Refusal(
                f"Kubernetes at {host} denied access to the {description} ({error.reason}). Log in "
                "as a user with the roles in manifests/base/rbac.yaml."
            ) from None
        except urllib3.exceptions.HTTPError:
            raise Refusal(f"Can't reach Kubernetes at {host}. Check the kubeconfig.") from None
