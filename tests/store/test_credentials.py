"""Each source of credentials. Every address that a test configures is on the loopback interface."""

import json
import threading
import traceback
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qs, urlsplit

import pytest
from minio.credentials import AssumeRoleProvider

from melaflow.errors import Refusal
from melaflow.store import StoreUnavailable, connection, credentials, open_store
from tests.minio_server import find_free_port

IDENTITY_TOKEN = "test-identity-token"


class IssuerHandler(BaseHTTPRequestHandler):
    """A mock of STS (POST) and of a container's credentials endpoint (GET)."""

    def do_POST(self):
        (token,) = parse_qs(urlsplit(self.path).query)["WebIdentityToken"]
        fields = self.build_fields("SessionToken")
        body = "".join(f"<{name}>{value}</{name}>" for name, value in fields.items())
        for tag in ("Credentials", "AssumeRoleWithWebIdentityResult", "Response"):
            body = f"<{tag}>{body}</{tag}>"
        self.send_body(token, body)

    def do_GET(self):
        self.send_body(self.headers["Authorization"], json.dumps(self.build_fields("Token")))

    def build_fields(self, token_field):
        session = self.server.session
        return {
            "AccessKeyId": session.access_key,
            "SecretAccessKey": session.secret_key,
            token_field: session.session_token,
            "Expiration": f"{datetime.now(UTC) + self.server.lifetime:%Y-%m-%dT%H:%M:%SZ}",
        }

    def send_body(self, token, body):
        self.server.received_tokens.append(token)
        self.send_response(self.server.status)
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def session(minio, monkeypatch):
    """Temporary credentials from MinIO's STS. The environment has no fixed keys."""
    for name in credentials.KEY_VARIABLES:
        monkeypatch.delenv(name)
    return AssumeRoleProvider(
        sts_endpoint=minio.endpoint, access_key=minio.access_key, secret_key=minio.secret_key
    ).retrieve()


@pytest.fixture
def issuer(session):
    with HTTPServer(("127.0.0.1", 0), IssuerHandler) as server:
        server.session, server.lifetime, server.status = session, timedelta(hours=1), 200
        server.received_tokens, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def token_file(issuer, tmp_path, monkeypatch):
    """Selects web identity, with `issuer` as the STS."""
    file = tmp_path / "token"
    file.write_text(IDENTITY_TOKEN)
    monkeypatch.setenv("AWS_ENDPOINT_URL_STS", issuer.url)
    monkeypatch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", str(file))
    monkeypatch.setenv("AWS_ROLE_ARN", "arn:aws:iam::000000000000:role/melaflow")
    return file


def assert_conditional_writes_work(location):
    store = open_store(location)
    assert store.create("key", b"first")
    assert not store.create("key", b"second")
    _, version = store.read_versioned("key")
    assert store.compare_and_swap("key", b"third", version)
    assert not store.compare_and_swap("key", b"fourth", version)
    assert store.read("key") == b"third"


def test_a_session_token_signs_requests_and_conditional_writes(minio, session, monkeypatch):
    bucket = minio.bucket()
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", session.access_key)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", session.secret_key)
    with pytest.raises(Refusal, match=r"Check AWS_ACCESS_KEY_ID.*AWS_SESSION_TOKEN"):
        open_store(bucket).list()
    monkeypatch.setenv("AWS_SESSION_TOKEN", session.session_token)
    assert_conditional_writes_work(bucket)


def test_minio_keys_take_precedence(minio, issuer, token_file, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "another-account")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "test-secret")
    monkeypatch.setenv("MINIO_ACCESS_KEY", minio.access_key)
    monkeypatch.setenv("MINIO_SECRET_KEY", f"{minio.secret_key}\n")
    assert_conditional_writes_work(minio.bucket())
    assert issuer.received_tokens == []


def test_web_identity_is_exchanged_once_while_its_keys_are_valid(minio, issuer, token_file):
    assert_conditional_writes_work(minio.bucket())
    assert issuer.received_tokens == [IDENTITY_TOKEN]


def test_expired_keys_are_renewed_with_the_current_token(minio, issuer, token_file):
    issuer.lifetime = timedelta(0)
    store = open_store(minio.bucket())
    store.write("key", b"content")
    token_file.write_text("rotated-token")
    assert store.read("key") == b"content"
    assert issuer.received_tokens[-1] == "rotated-token"


def test_container_credentials_are_fetched_from_their_uri(minio, issuer, monkeypatch):
    monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", issuer.url)
    monkeypatch.setenv("AWS_CONTAINER_AUTHORIZATION_TOKEN", IDENTITY_TOKEN)
    monkeypatch.setenv("AWS_ENDPOINT_URL_STS", f"http://127.0.0.1:{find_free_port()}")
    assert_conditional_writes_work(minio.bucket())
    assert issuer.received_tokens == [IDENTITY_TOKEN]


@pytest.mark.parametrize("failure", ["rejected token", "missing file", "STS down"])
def test_a_failed_exchange_names_the_variable_and_not_the_token(
    minio, issuer, token_file, monkeypatch, failure
):
    issuer.status = 403
    if failure == "missing file":
        token_file.unlink()
    if failure == "STS down":
        monkeypatch.setattr(connection, "RETRY_SECONDS", 0)
        monkeypatch.setenv("AWS_ENDPOINT_URL_STS", f"http://127.0.0.1:{find_free_port()}")
    with pytest.raises(Refusal, match="Check AWS_WEB_IDENTITY_TOKEN_FILE") as caught:
        open_store(minio.bucket()).list()
    assert isinstance(caught.value, StoreUnavailable) == (failure == "STS down")
    assert IDENTITY_TOKEN not in "".join(traceback.format_exception(caught.value, limit=0))


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, "set MINIO_ACCESS_KEY and MINIO_SECRET_KEY, or AWS_ACCESS_KEY_ID"),
        ({"AWS_WEB_IDENTITY_TOKEN_FILE": "", "AWS_REGION": "eu-west-1"}, "set MINIO_ACCESS_KEY"),
        ({"MINIO_ACCESS_KEY": "someone", "AWS_ACCESS_KEY_ID": "other"}, r"set MINIO_SECRET_KEY\."),
    ],
)
def test_missing_credentials_are_refused_without_a_request(monkeypatch, variables, expected):
    # That provider's default is the instance metadata service, so it must not even be created.
    monkeypatch.delattr(credentials, "IamAwsProvider")
    monkeypatch.setenv("MINIO_ENDPOINT", f"http://127.0.0.1:{find_free_port()}")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(Refusal, match=expected):
        open_store("s3://bucket")
