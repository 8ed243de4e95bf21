"""A bucket's credentials: fixed keys, AWS's environment variables, or an IAM role."""

import os

import urllib3
from minio.credentials import (
    ChainedProvider,
    Credentials,
    EnvAWSProvider,
    IamAwsProvider,
    Provider,
    StaticProvider,
)
from urllib3.exceptions import HTTPError

from melaflow.errors import Refusal
from melaflow.store.interface import StoreUnavailable

KEY_VARIABLES = ("MINIO_ACCESS_KEY", "MINIO_SECRET_KEY")

_WEB_IDENTITY_VARIABLE = "AWS_WEB_IDENTITY_TOKEN_FILE"
# In IamAwsProvider's order. Without any of them it would query the instance metadata service.
_ROLE_VARIABLES = (
    _WEB_IDENTITY_VARIABLE,
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
)


class CredentialChain(ChainedProvider):
    """The given keys, then the providers that the environment selects. Renews a role's keys."""

    def __init__(self, access_key: str, secret_key: str, http: urllib3.PoolManager) -> None:
        providers: dict[str, Provider] = {}
        if access_key and secret_key:
            providers[" and ".join(KEY_VARIABLES)] = StaticProvider(access_key, secret_key)
        elif access_key or secret_key:
            missing = "MINIO_SECRET_KEY" if access_key else "MINIO_ACCESS_KEY"
            raise Refusal(f"To reach an s3:// location, set {missing}.")
        if os.environ.get("AWS_ACCESS_KEY_ID"):
            names = "AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_SESSION_TOKEN"
            providers[names] = EnvAWSProvider()
        if variable := next(filter(os.environ.get, _ROLE_VARIABLES), None):
            # With container credentials, custom_endpoint would replace their own URI.
            is_web_identity = variable == _WEB_IDENTITY_VARIABLE
            sts_endpoint = os.environ.get("AWS_ENDPOINT_URL_STS") if is_web_identity else None
            providers[f"{variable} and its IAM role"] = IamAwsProvider(
                custom_endpoint=sts_endpoint, http_client=http
            )
        if not providers:
            raise Refusal(
                "To reach an s3:// location, set MINIO_ACCESS_KEY and MINIO_SECRET_KEY, or "
                f"AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or {_WEB_IDENTITY_VARIABLE}."
            )
        super().__init__(list(providers.values()))
        self.remedy = f"Check {', or '.join(providers)}."

    def retrieve(self) -> Credentials:
        # The providers' messages are dropped, since their URLs contain the web identity token.
        try:
            return super().retrieve()
        except HTTPError:
            cause = "The service that issues the bucket's credentials isn't answering."
            raise StoreUnavailable(f"{cause} {self.remedy}") from None
        except (ValueError, KeyError, OSError, SyntaxError):
            raise Refusal(f"The bucket's credentials can't be retrieved. {self.remedy}") from None
