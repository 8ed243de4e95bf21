import functools

import pytest
import yaml

from melaflow.errors import Refusal
from melaflow.form import AblationSettings, AdaptationSettings, Settings
from melaflow.pipelines.compile import compile_pipeline
from melaflow.pipelines.presets import resolve_settings

IMAGE = "registry.example/melaflow@sha256:" + "0" * 64


class CompiledPipeline:
    def __init__(self, settings, local=False):
        self.settings = settings
        self.spec = next(yaml.safe_load_all(compile_pipeline(settings, IMAGE, local=local)))
        self.form = self.spec["root"]["inputDefinitions"]["parameters"]
        self.containers = {
            name.removeprefix("exec-"): executor["container"]
            for name, executor in self.spec["deploymentSpec"]["executors"].items()
        }
        dags = [
            part["dag"]
            for part in [self.spec["root"], *self.spec["components"].values()]
            if "dag" in part
        ]
        self.all_tasks = {name: task for dag in dags for name, task in dag["tasks"].items()}
        self.parents = {
            child: name
            for name, task in self.all_tasks.items()
            for child in self.spec["components"][task["componentRef"]["name"]]
            .get("dag", {})
            .get("tasks", {})
        }
        self.tasks = {name: self.all_tasks[name] for name in self.containers}

    def list_consumers(self, producer, output):
        """The steps that receive that artifact, directly or inside a loop."""
        references = [
            {"taskOutputArtifact": {"producerTask": producer, "outputArtifactKey": output}},
            {"componentInputArtifact": f"pipelinechannel--{producer}-{output}"},
        ]
        return {
            name
            for name, task in self.tasks.items()
            if any(
                reference in references
                for reference in task["inputs"].get("artifacts", {}).values()
            )
        }

    @functools.cache  # noqa: B019
    def list_upstream(self, name):
        """The tasks that `name`, or a loop around it, waits for."""
        direct = self.all_tasks[name].get("dependentTasks", [])
        enclosing = [self.parents[name]] if name in self.parents else []
        return set(direct).union(*map(self.list_upstream, direct + enclosing))


@pytest.fixture(scope="module")
def training():
    return CompiledPipeline(resolve_settings("quick", []))


@pytest.fixture(scope="module")
def ablation():
    return CompiledPipeline(resolve_settings("quick", [], AblationSettings))


@pytest.fixture(scope="module")
def adaptation():
    return CompiledPipeline(resolve_settings("quick", [], AdaptationSettings))


@pytest.fixture(params=["training", "ablation", "adaptation"])
def compiled(request):
    return request.getfixturevalue(request.param)


def test_no_step_before_evaluate_receives_test_rows(training, ablation):
    assert training.list_consumers("ingest", "dataset") == {"split"}
    assert training.list_consumers("ingest-2", "dataset") == {"evaluate"}
    assert training.list_consumers("split", "test") == {"evaluate", "publish"}
    assert training.list_consumers("split", "record") == {"publish"}
    assert ablation.list_consumers("ingest", "dataset") == {"split"}
    assert ablation.list_consumers("split", "test") == {"evaluate-trial"}


def test_a_step_that_collects_artifacts_also_takes_one_that_is_cached_whenever_they_are(
    training, ablation
):
    """Otherwise KFP's launcher fails on a list of a new artifact, then a cached one."""
    assert "blend" in training.list_consumers("split", "validation")
    assert ablation.list_consumers("split", "record") == {"publish-ablation"}


def test_validation_rows_serve_only_blend(training, ablation):
    for compiled in (training, ablation):
        assert compiled.list_consumers("split", "validation") == {"blend"}


def test_only_the_first_and_last_steps_are_never_cached(compiled):
    uncached = [name for name, task in compiled.tasks.items() if not task["cachingOptions"]]
    assert sorted(name.partition("-")[0] for name in uncached) == ["check", "publish"]


def test_the_job_id_and_the_store_reach_no_cached_step(compiled):
    for name, task in compiled.tasks.items():
        if task["cachingOptions"]:
            assert "pipeline_job" not in str(task), name
            assert "store" not in task["inputs"]["parameters"], name


def test_the_two_methods_do_not_wait_for_each_other_on_a_cluster(training):
    before_training = {"check", "ingest", "ingest-2", "split"}
    assert training.list_upstream("covd") == before_training
    assert training.list_upstream("aoa-gru") == before_training | {"gabor", "unet", "ensemble"}
    assert not any("iteratorPolicy" in task for task in training.all_tasks.values())


def test_only_steps_that_run_a_network_request_a_gpu(training, ablation, adaptation):
    def list_gpu_steps(compiled):
        return {n for n, each in compiled.containers.items() if "accelerator" in each["resources"]}

    methods = {"unet", "ensemble", "aoa-gru", "covd"}
    assert list_gpu_steps(training) == methods | {"blend", "evaluate"}
    assert list_gpu_steps(ablation) == {"covd", "blend", "evaluate-trial"}
    assert list_gpu_steps(adaptation) == {"fine-tune", "blend-adaptation", "evaluate-adaptation"}


def test_a_local_run_has_one_order_and_no_retries():
    local = CompiledPipeline(Settings(), local=True)
    assert local.parents["aoa-gru"] in local.list_upstream("covd")
    assert local.all_tasks[local.parents["covd"]]["iteratorPolicy"] == {"parallelismLimit": 1}
    assert not any("retryPolicy" in task for task in local.tasks.values())


def test_the_form_is_short_and_its_defaults_give_the_presets_settings(compiled):
    fields = compiled.settings.get_parameter_fields()
    assert compiled.form.keys() == fields.keys()
    assert len(fields) <= 22
    epochs = "adapt_epochs" if isinstance(compiled.settings, AdaptationSettings) else "covd_epochs"
    assert {"data", "run_name", epochs, "target_sensitivity"} <= fields.keys()
    for name, field in fields.items():
        assert compiled.form[name]["description"] == field.description
    defaults = {name: parameter["defaultValue"] for name, parameter in compiled.form.items()}
    assert compiled.settings.parse_parameters(defaults, {}).dump_form() == (
        compiled.settings.dump_form()
    )
    assert compiled.form["gpus"]["parameterType"] == "STRING"


def test_a_setting_that_other_settings_omits_keeps_the_presets_value(training):
    compiled = training.tasks["check"]["inputs"]["parameters"]["compiled_settings"]
    form = training.settings.dump_parameters() | {"other_settings": {"unet_epochs": 7.0}}
    settings = Settings.parse_parameters(form, compiled["runtimeValue"]["constant"])
    assert settings == training.settings.model_copy(update={"unet_epochs": 7})


@pytest.mark.parametrize(
    ("settings_class", "name", "message"),
    [
        (Settings, "seed", "seed has a field of its own"),
        (Settings, "unet_epoch", "unet_epochs"),
        (AblationSettings, "unet_epochs", "doesn't use unet_epochs"),
    ],
)
def test_other_settings_refuses_a_name_that_would_have_no_effect(settings_class, name, message):
    form = settings_class().dump_parameters() | {"other_settings": {name: 1}}
    with pytest.raises(Refusal, match=message):
        settings_class.parse_parameters(form, {})


def test_every_step_has_a_title_and_the_image_and_installs_nothing(compiled):
    for name, container in compiled.containers.items():
        assert compiled.tasks[name]["taskInfo"]["name"][0].isupper()
        assert container["image"] == IMAGE
        assert "pip install" not in " ".join(container["command"])


def test_no_step_copies_table_rows_into_the_ui(compiled):
    from kfp.dsl.constants import DISABLE_ARTIFACT_PREVIEWS_FLAG

    for container in compiled.containers.values():
        assert DISABLE_ARTIFACT_PREVIEWS_FLAG in container["args"]
