import pytest
import yaml

from melaflow.pipelines.cluster.launcher import Provider, resolve_provider

ROOT = "s3://melaflow/artifacts"
DEFAULT = {"endpoint": "default:9000", "disableSSL": True, "credentials": {"fromEnv": True}}
SECRET_REF = {"secretName": "keys"}
OVERRIDE = {"bucketName": "melaflow", "credentials": {"secretRef": SECRET_REF}}


@pytest.mark.parametrize("key", ["overrides", "Overrides"])
def test_the_first_matching_override_updates_the_default(key):
    overrides = [
        OVERRIDE | {"bucketName": "other", "endpoint": "other-bucket"},
        OVERRIDE | {"keyPrefix": "data", "endpoint": "other-prefix"},
        OVERRIDE | {"keyPrefix": "artifacts/", "disableSSL": False},
        OVERRIDE | {"endpoint": "later"},
    ]
    providers = yaml.dump({"s3": {"default": DEFAULT, key: overrides}})
    assert resolve_provider(providers, ROOT) == Provider("default:9000", False, SECRET_REF)


@pytest.mark.parametrize(
    "providers",
    [
        yaml.dump({"s3": {"overrides": [OVERRIDE]}}),
        yaml.dump({"s3": {"default": DEFAULT, "overrides": [{"bucketName": "melaflow"}]}}),
        yaml.dump({"minio": {"default": DEFAULT}}),
        "s3: [",
        "text",
    ],
)
def test_an_incomplete_configuration_has_no_provider(providers):
    assert resolve_provider(providers, ROOT) is None
