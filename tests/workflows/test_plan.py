import json

import pytest
import timm
from safetensors.torch import save_file

from melaflow import Refusal
from melaflow.form import AblationSettings, Settings
from melaflow.sources.synthetic import generate_dataset
from melaflow.training.backbones import create_backbone
from melaflow.training.weights import RESNET, UNET_ENCODER, locate_weights
from melaflow.workflows.plan import plan_ablation, plan_run, read_listing

BACKBONE = "resnet10t"
IAOEDTT = {"gabor", "unet", "ensemble", "aoa-gru"}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    directory = tmp_path_factory.mktemp("data")
    generate_dataset(directory, lesions=50)
    table = directory / "metadata.csv"
    rows = table.read_text().splitlines()
    rows = [row.replace("synthetic", "naevi") if ",nv," in row else row for row in rows]
    table.write_text("\n".join(rows))
    return str(directory)


@pytest.fixture
def values(data, tmp_path):
    store = str(tmp_path / "store")
    return {"data": [data], "store": store, "weights": "none", "covd_backbones": [BACKBONE]}


@pytest.fixture
def plan(values):
    return lambda **changes: plan_run(Settings.parse(values | changes))


def get_jobs(plan):
    """By step, for a plan with one member for each method."""
    jobs = {job.step: job for (member,) in plan.members.values() for job in member}
    return jobs | {"ingest": plan.ingest, "external": plan.external, "split": plan.split}


def list_changed_jobs(before, after):
    before, after = get_jobs(before), get_jobs(after)
    return {step for step in before | after if before.get(step) != after.get(step)}


@pytest.mark.parametrize(
    ("change", "jobs"),
    [
        ({"covd_loss": "triplet"}, {"covd"}),
        ({"unet_epochs": 1}, {"unet"}),
        ({"seed": 1}, {"covd", "unet", "ensemble", "aoa-gru"}),
        ({"split_seed": 1}, {"split"}),
        ({"image_size": 64}, {"ingest"}),
        ({"methods": ["covd"]}, IAOEDTT),
        ({"methods": ["iaoedtt"]}, {"covd"}),
        ({"run_name": "x", "promote": True, "deciding_source": "synthetic"}, set()),
    ],
)
def test_a_setting_changes_only_the_jobs_of_its_own_steps(plan, change, jobs):
    assert list_changed_jobs(plan(), plan(**change)) == jobs


def test_a_disabled_method_has_no_jobs(plan):
    covd, iaoedtt = plan(methods=["covd"]), plan(methods=["iaoedtt"], covd_backbones=["unused"])
    assert (list(covd.members), list(iaoedtt.members)) == (["covd"], ["iaoedtt"])


def test_changed_weights_change_only_the_job_that_starts_from_them(plan, tmp_path):
    def save_random_weights(name):
        save_file(timm.create_model(name).state_dict(), tmp_path / f"{name}.safetensors")

    jobs = {BACKBONE: "covd", UNET_ENCODER: "unet", RESNET: "ensemble"}
    for name in jobs:
        save_random_weights(name)
    after = plan(weights=str(tmp_path))
    for name, job in jobs.items():
        save_random_weights(name)
        before, after = after, plan(weights=str(tmp_path))
        assert list_changed_jobs(before, after) == {job}


def test_ingest_gets_the_listing_through_the_cache_store(plan, data):
    result = plan(external_data=[data])
    json.dumps(result.parameters.model_dump(), allow_nan=False)
    for job in (result.ingest, result.external):
        assert job.model_validate_json(job.model_dump_json()) == job
        assert read_listing(job.listing).fingerprint == result.parameters.data_fingerprint
    with pytest.raises(Refusal, match="Start the run again"):
        read_listing("0" * 64)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"promote": True, "split_by": "image"}, "split_by=group"),
        ({"deciding_source": "synthetik"}, "Did you mean 'synthetic'"),
        ({"deciding_source": "naevi"}, "'naevi' has no melanoma"),
        ({"covd_backbones": ["resnet10tt"]}, "Did you mean 'resnet10t'"),
        ({"weights": "/nowhere"}, "/nowhere"),
        ({"external_data": ["/nowhere"]}, "/nowhere"),
        ({"split_fractions": [0.98, 0.01, 0.01]}, "needs at least"),
    ],
)
def test_invalid_settings_are_refused_and_the_store_is_not_created(plan, tmp_path, change, message):
    with pytest.raises(Refusal, match=message):
        plan(**change)
    assert not (tmp_path / "store").exists()


def test_problems_of_the_store_and_of_the_data_are_reported_together(plan, monkeypatch):
    monkeypatch.setenv("KFP_POD_NAME", "check")
    with pytest.raises(Refusal, match=r"(?s)s3://bucket/prefix.*/no-data.*/no-external"):
        plan(data=["/no-data"], external_data=["/no-external"])


def test_the_ablation_has_table_1_and_the_sweep_once_for_each_seed(values, plan):
    result = plan_ablation(
        AblationSettings.parse(values | {"ablation_lambdas": [0.2, 1], "ablation_seeds": [3, 4]})
    )
    trials = [job.settings for (job,) in result.members["covd"]]
    arms = [("none", 0), ("contrastive", 0.2), ("triplet", 0.2)]
    arms += [(loss, weight) for loss in ("covd_contrastive", "covd_triplet") for weight in (0.2, 1)]
    assert [(each["covd_loss"], each["covd_lambda"], each["seed"]) for each in trials] == [
        (*arm, seed) for arm in arms for seed in (3, 4)
    ]
    assert (result.ingest, result.split) == (plan().ingest, plan().split)


@pytest.mark.parametrize("class_count", [0, 7])
def test_a_backbone_starts_from_its_own_file_whatever_its_head(plan, tmp_path, class_count):
    state = timm.create_model(BACKBONE, num_classes=class_count).state_dict()
    save_file(state, file := tmp_path / "derm=1.safetensors")
    own = plan(backbone_weights=[f"{BACKBONE}={file}"])
    assert list_changed_jobs(plan(), own) == {"covd"}
    located = locate_weights(BACKBONE, get_jobs(own)["covd"].settings["weights"])
    loaded = create_backbone(BACKBONE, 32, located).state_dict()
    assert loaded.keys() == {key for key in state if not key.startswith("fc.")}
    assert all(value.equal(state[key]) for key, value in loaded.items())


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("resnet10={}/partial.safetensors", "'resnet10', which this run doesn't train"),
        ("resnet10t={}/absent.safetensors", "absent.safetensors doesn't exist"),
        ("resnet10t={}/partial.safetensors", "doesn't hold the weights of resnet10t"),
        ("resnet10t={}/derm.pth", "TIMM_NAME=FILE.safetensors"),
    ],
)
def test_weights_that_would_not_be_loaded_whole_are_refused(plan, tmp_path, entry, message):
    state = timm.create_model(BACKBONE).state_dict()
    del state["layer2.0.conv1.weight"]
    save_file(state, tmp_path / "partial.safetensors")
    with pytest.raises(Refusal, match=message):
        plan(backbone_weights=[entry.format(tmp_path)])


@pytest.mark.parametrize(("method", "network"), [("covd", RESNET), ("iaoedtt", BACKBONE)])
def test_weights_for_a_disabled_method_are_refused(plan, method, network):
    with pytest.raises(Refusal, match="which this run doesn't train"):
        plan(methods=[method], backbone_weights=[f"{network}=own.safetensors"])
