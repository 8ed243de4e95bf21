"""Resolves a pipeline root against the `providers` of the kfp-launcher ConfigMap, as KFP does."""

from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import yaml


@dataclass(frozen=True)
class Provider:
    """`secret_ref` is None if the credentials come from the pod's environment."""

    endpoint: str
    disable_ssl: bool
    secret_ref: dict[str, str] | None

    @property
    def origin(self) -> str:
        """The origin that KFP's UI connects to. `disable_ssl` overrides the endpoint's scheme."""
        scheme = "http" if self.disable_ssl else "https"
        return normalize_origin(f"{scheme}://{self.endpoint.rpartition('://')[2]}")


def normalize_origin(url: str) -> str:
    """Lower case, and without a trailing slash or the scheme's default port."""
    url = url.strip().rstrip("/").lower()
    return url.removesuffix(":443" if url.startswith("https://") else ":80")


def resolve_provider(providers: str, pipeline_root: str) -> Provider | None:
    """The default provider, updated by the first override that matches `pipeline_root`.

    Returns None if `providers` lacks the root's scheme, or if KFP's driver would reject it.
    """
    root = urlsplit(pipeline_root)
    prefix = f"{root.path.strip('/')}/"
    try:
        # KFP's own examples capitalize `Overrides`, and its parser ignores case.
        section = {
            key.lower(): each for key, each in yaml.safe_load(providers)[root.scheme].items()
        }
        matches = [
            override
            for override in section.get("overrides") or []
            if override.get("bucketName") == root.netloc
            and prefix.startswith(override.get("keyPrefix") or "")
        ]
        provider = Provider("", False, None)
        for entry in (section["default"], *matches[:1]):
            provider = _apply_entry(provider, entry)
    except (yaml.YAMLError, AttributeError, KeyError, TypeError):
        return None
    return provider


def _apply_entry(provider: Provider, entry: dict[str, Any]) -> Provider:
    credentials = entry["credentials"]
    return Provider(
        str(entry.get("endpoint") or provider.endpoint),
        bool(entry.get("disableSSL", provider.disable_ssl)),
        None if credentials.get("fromEnv") else credentials["secretRef"],
    )
