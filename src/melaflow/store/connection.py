"""The minio client for MINIO_ENDPOINT, with retries, timeouts and error translation."""

import functools
import io
import os
import ssl
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import urllib3
from minio import Minio
from minio.error import MinioException, S3Error
from urllib3.exceptions import HTTPError, SSLError

from melaflow.errors import Refusal
from melaflow.store.credentials import KEY_VARIABLES, CredentialChain
from melaflow.store.interface import StoreUnavailable

# A request to a server that is down or unresponsive fails after at most the sum of these.
READ_TIMEOUT_SECONDS = 10.0
RETRY_SECONDS = 12.0

_RETRIED_STATUSES = (500, 502, 503, 504)
_CREDENTIAL_ERRORS = (
    "InvalidAccessKeyId",
    "SignatureDoesNotMatch",
    "ExpiredToken",
    "InvalidToken",
    "InvalidTokenId",
)
_REMEDIES = {
    "NoSuchBucket": "Create the bucket, or correct its name.",
    "XMinioStorageFull": "Its disk is full. Free some space on it; `melaflow prune` frees more.",
    # MinIO's response when its disk fills during an upload.
    "IncompleteBody": "The upload was cut off. Check the server's free space, then try again.",
    "XMinioAdminBucketQuotaExceeded": "The bucket is full: raise its quota, or `melaflow prune`.",
    "RequestTimeTooSkewed": "Set this machine's clock, or the server's.",
}


class RetryingPoolManager(urllib3.PoolManager):
    """Retries a request for RETRY_SECONDS, which outlasts a server's restart.

    urllib3's Retry counts attempts, so it can't bound both refused connections and read timeouts
    by one deadline. After the deadline, requests fail fast so that a command's waits don't add up.
    """

    _fail_fast_until = 0.0

    def urlopen(self, method: str, url: str, redirect: bool = False, **options: Any) -> Any:  # type: ignore[override]
        if time.monotonic() < self._fail_fast_until:
            raise HTTPError
        body = options.pop("body", None)
        options["preload_content"] = True  # so that an interrupted download is retried too
        deadline = time.monotonic() + RETRY_SECONDS
        while True:
            try:
                # With a stream, the timeout applies to each block instead of the whole body.
                stream = io.BytesIO(body) if body else None
                response = super().urlopen(method, url, redirect, body=stream, **options)
                if response.status not in _RETRIED_STATUSES or time.monotonic() > deadline:
                    return response
            except HTTPError as error:
                if _is_tls_misconfigured(error):
                    raise
                if time.monotonic() > deadline:
                    self._fail_fast_until = time.monotonic() + RETRY_SECONDS / 2
                    raise
            time.sleep(0.25)


def _is_tls_misconfigured(error: Exception) -> bool:
    """A TLS error other than the closed connection of a server that is stopping."""
    return isinstance(error, SSLError) and not isinstance(error.args[0], ssl.SSLEOFError)


class Connection:
    """With empty keys, the credentials come from AWS's environment variables."""

    def __init__(self, endpoint: str, access_key: str, secret_key: str) -> None:
        self.endpoint = endpoint
        self.http = RetryingPoolManager(timeout=READ_TIMEOUT_SECONDS, retries=False, maxsize=32)
        credentials = CredentialChain(access_key, secret_key, self.http)
        self._remedies = _REMEDIES | dict.fromkeys(_CREDENTIAL_ERRORS, credentials.remedy)
        self._remedies["AccessDenied"] = f"{credentials.remedy} The policy must allow this bucket."
        try:
            self.client = Minio(
                endpoint.removeprefix("http://").removeprefix("https://"),
                credentials=credentials,
                secure=not endpoint.startswith("http://"),
                http_client=self.http,
            )
        except ValueError:
            # Not quoted, since a malformed endpoint may contain a password.
            raise Refusal(
                "MINIO_ENDPOINT must be HOST:PORT, or http://HOST:PORT for a server without TLS."
            ) from None

    @contextmanager
    def translate_errors(self, location: str) -> Iterator[None]:
        """Translate the client's errors into a Refusal. Their own text may contain a signed URL."""
        server = f"MinIO at {self.endpoint}"
        try:
            yield
        except S3Error as error:
            if error.code == "NoSuchKey":
                raise KeyError(location) from None
            remedy = self._remedies.get(error.code or "", error.message)
            error_type = StoreUnavailable if error.response.status in _RETRIED_STATUSES else Refusal
            raise error_type(f"{server} refused {location} ({error.code}). {remedy}") from None
        except (HTTPError, MinioException, SyntaxError) as error:  # the last: a non-XML response
            if _is_tls_misconfigured(error):
                raise Refusal(
                    f"No TLS connection to {server}: {error}. Point SSL_CERT_FILE at its CA's "
                    "certificate or, if it has no TLS, start MINIO_ENDPOINT with http://."
                ) from None
            raise StoreUnavailable(
                f"{server} isn't answering requests for {location}. Check that it is running, "
                "and that MINIO_ENDPOINT names its S3 port."
            ) from None
        except ValueError as error:
            raise Refusal(f"{location} is not a valid S3 URI: {error}.") from None


@functools.cache
def _get_cached_connection(
    endpoint: str, access_key: str, secret_key: str, _aws_variables: frozenset[tuple[str, str]]
) -> Connection:
    """`_aws_variables` is only a part of the cache key: the providers read the environment."""
    return Connection(endpoint, access_key, secret_key)


def get_connection() -> Connection:
    """The connection that the environment describes, shared within the process."""
    names = ("MINIO_ENDPOINT", *KEY_VARIABLES)
    endpoint, access_key, secret_key = (os.environ.get(name, "").strip() for name in names)
    if not endpoint:
        raise Refusal(
            "To reach an s3:// location, set MINIO_ENDPOINT, and credentials such as "
            "MINIO_ACCESS_KEY and MINIO_SECRET_KEY."
        )
    aws_variables = frozenset(item for item in os.environ.items() if item[0].startswith("AWS_"))
    return _get_cached_connection(endpoint, access_key, secret_key, aws_variables)
