"""A KFP server: its health check, its client, and the translation of its errors."""

import io
import json
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import kfp
import urllib3
from kfp.client.token_credentials_base import TokenCredentialsBase
from kfp_server_api import ApiException, Configuration

from melaflow.errors import Refusal

# The first backend that takes a GPU count, a node selector and tolerations from the run form.
MIN_VERSION = (2, 14)
TIMEOUT_SECONDS = 10


@dataclass(frozen=True)
class Health:
    version: str
    multi_user: bool

    @property
    def release(self) -> tuple[int, int] | None:
        """The major and minor version. A custom build has none."""
        match = re.match(r"v?(\d+)\.(\d+)", self.version)
        return (int(match[1]), int(match[2])) if match else None


@dataclass(frozen=True)
class _TokenFileCredentials(TokenCredentialsBase):
    """Reads `path` for every request, so that a renewed token is used at once.

    Unlike kfp's ServiceAccountTokenVolumeCredentials, it raises Refusal for an unusable file.
    """

    path: Path

    def read_token(self) -> str:
        try:
            token = self.path.read_text(encoding="ascii", errors="replace").strip()
        except OSError as error:
            raise Refusal(f"Can't read --token-file {self.path}: {error.strerror}.") from None
        if not re.fullmatch(r"[!-~]+", token):
            raise Refusal(f"--token-file {self.path} must contain one token, and nothing else.")
        return token

    def refresh_api_key_hook(self, config: Configuration) -> None:
        config.api_key["authorization"] = self.read_token()


@dataclass
class Server:
    """`host` is the address of the API or the UI. Only a multi-user server uses `namespace`.

    `token` takes precedence over `token_file`.
    """

    host: str
    namespace: str = "kubeflow"
    token: str = field(default="", repr=False)
    ca_cert: Path | None = None
    token_file: Path | None = None

    def __post_init__(self) -> None:
        self.host, self.token = self.host.rstrip("/"), self.token.strip()
        self._credentials = None
        if self.token_file and not self.token:
            self._credentials = _TokenFileCredentials(self.token_file)
        # Without a host, kfp.Client would connect to whatever cluster the kubeconfig names.
        if not re.fullmatch(r"https?://[^@\s]+", self.host):
            raise Refusal("--host must be KFP's address, such as http://localhost:8080.")
        if not self.token.isprintable():
            raise Refusal("The token must be one line, as `kubectl create token` prints it.")

    def check_health(self) -> Health:
        """Refuse a server that can't run the pipeline."""
        # kfp.Client's own health check has no timeout, and drops the version.
        pool = urllib3.PoolManager(ca_certs=self.ca_cert, timeout=TIMEOUT_SECONDS, retries=False)
        token = self._credentials.read_token() if self._credentials else self.token
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        with self.translate_errors():
            response = pool.request("GET", f"{self.host}/apis/v2beta1/healthz", headers=headers)
            if response.status in (302, 401, 403):  # 302 leads to a login page
                raise ApiException(status=401)
        try:
            body = response.json()
            version = body.get("tag_name") or body["apiServerTagName"]  # the API; the UI
        except (ValueError, KeyError, AttributeError):
            raise Refusal(
                f"No KFP 2 API responds at {self.host}. Check the address: in a full Kubeflow, "
                "it ends in /pipeline."
            ) from None
        health = Health(str(version), bool(body.get("multi_user")))
        if health.release and health.release < MIN_VERSION:
            minimum = ".".join(map(str, MIN_VERSION))
            raise Refusal(f"{self.host} has KFP version {version}. Upgrade to {minimum} or later.")
        if health.multi_user and self.namespace == "kubeflow":
            raise Refusal("This KFP is multi-user. Give your profile's namespace with --namespace.")
        return health

    @cached_property
    def client(self) -> kfp.Client:
        self.check_health()
        with (
            warnings.catch_warnings(action="ignore", category=FutureWarning),
            self.translate_errors(),
        ):
            return kfp.Client(
                self.host,
                namespace=self.namespace,
                existing_token=self.token,
                credentials=self._credentials,
                ssl_ca_cert=self.ca_cert and str(self.ca_cert),
            )

    def format_url(self, page: str) -> str:
        """The URL of one of the UI's pages."""
        return f"{self.host}/#/{page}"

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Raise the client's errors as Refusal, and suppress its standard output."""
        try:
            with redirect_stdout(io.StringIO()):
                yield
        except ApiException as error:
            if error.status in (401, 403):
                remedy = "Set KF_PIPELINES_TOKEN to"
                if self._credentials:
                    remedy = f"--token-file {self.token_file} must contain"
                raise Refusal(
                    f"KFP at {self.host} denied access. {remedy} an unexpired token that may use "
                    f"the namespace {self.namespace}."
                ) from None
            raise Refusal(f"KFP at {self.host} refused: {_get_error_message(error)}") from None
        except urllib3.exceptions.SSLError as error:
            raise Refusal(
                f"No TLS connection to {self.host}: {error}. Give its CA with --ca-cert."
            ) from None
        except urllib3.exceptions.HTTPError:
            raise Refusal(
                f"KFP doesn't respond at {self.host}. Check the address, or open it with "
                "`kubectl -n kubeflow port-forward service/ml-pipeline-ui 8080:80`."
            ) from None


def _get_error_message(error: ApiException) -> str:
    try:
        body = json.loads(error.body)
        return str(body.get("message") or body["error_message"])  # the API; its upload handler
    except (TypeError, ValueError, KeyError):
        return f"{error.status} {error.reason}"
