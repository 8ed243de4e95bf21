import pytest

from melaflow import Refusal
from melaflow.form import AblationSettings, Settings
from melaflow.pipelines.presets import PRESETS, resolve_settings


def test_the_full_preset_is_the_defaults():
    assert resolve_settings("full", []) == resolve_settings(None, None) == Settings()


@pytest.mark.parametrize("name", ["demo", "quick", "paper-covd", "paper-iaoedtt"])
def test_each_preset_serves_both_pipelines(name):
    assert name in PRESETS
    settings = resolve_settings(name, [])
    assert settings != Settings()
    changed = settings.model_dump(exclude_defaults=True)
    expected = {
        key: value for key, value in changed.items() if key in AblationSettings.get_form_fields()
    }
    assert expected
    assert (
        resolve_settings(name, [], AblationSettings).model_dump(exclude_defaults=True) == expected
    )


def test_p_overrides_an_option_which_overrides_the_preset(tmp_path):
    preset = tmp_path / "own.yaml"
    preset.write_text("seed: 1\nrun_name: preset\nstore: preset\ndata: [preset]", "utf-8-sig")
    settings = resolve_settings(
        str(preset), ["store=p"], store="option", run_name="option", data=None
    )
    assert (settings.seed, settings.data) == (1, ["preset"])
    assert (settings.run_name, settings.store) == ("option", "p")


@pytest.mark.parametrize(
    ("override", "value"),
    [
        ("methods=covd", ["covd"]),
        ("methods=iaoedtt, covd", ["iaoedtt", "covd"]),
        ("masks=", []),
        ("split_fractions=0.6,0.2,0.2", [0.6, 0.2, 0.2]),
        ("label_map=MM=melanoma,N=nevus", ["MM=melanoma", "N=nevus"]),
        ("promote=true", True),
        ("calibrate=off", False),
        ("covd_learning_rate=1e-3", 0.001),
        ("run_name=007", "007"),
        ("deciding_source=no", "no"),
        ("gpus=0", "0"),
        ('node_selector={"pool": "gpu"}', {"pool": "gpu"}),
        ("tolerations=[]", []),
    ],
)
def test_a_value_is_read_as_its_settings_type(override, value):
    assert getattr(resolve_settings(None, [override]), override.partition("=")[0]) == value


@pytest.mark.parametrize(
    ("preset", "override", "message"),
    [
        ("qick", "seed=1", "Did you mean 'quick'"),
        (None, "covd_epoch=3", "Did you mean 'covd_epochs'"),
        (None, "covd_epochs", "NAME=VALUE"),
        (None, "covd_epochs=0", "covd_epochs='0'.*greater than or equal to 1"),
        (None, "covd_lambda=nan", "covd_lambda='nan'"),
        (None, "covd_loss=tripplet", "'triplet'"),
        (None, "methods=", "methods=.*at least 1"),
        (None, "node_selector={", "node_selector is neither YAML nor JSON"),
    ],
)
def test_an_invalid_value_is_refused_by_name(preset, override, message):
    with pytest.raises(Refusal, match=message):
        resolve_settings(preset, [override])


@pytest.mark.parametrize(
    ("content", "message"),
    [("- seed", "name: value"), ("sead: 1", "Did you mean 'seed'"), ("a: b: c", "neither YAML")],
)
def test_an_error_in_a_preset_file_is_refused(tmp_path, content, message):
    (tmp_path / "own.yaml").write_text(content)
    with pytest.raises(Refusal, match=message):
        resolve_settings(str(tmp_path / "own.yaml"), [])


def test_the_ablation_refuses_a_setting_that_it_would_ignore():
    with pytest.raises(Refusal, match="No setting 'promote'"):
        resolve_settings(None, ["promote=true"], AblationSettings)
