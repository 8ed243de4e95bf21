import inspect
import json
import shutil
from pathlib import Path
from pkgutil import resolve_name

import pytest
import yaml

from melaflow.components.runtime import TITLES
from melaflow.methods import METHODS, get_member_class
from tests.pipelines.workspace import Workspace, wait_for_exit


@pytest.mark.parametrize("name", METHODS)
def test_a_spec_names_its_member_class_and_functions_that_take_its_inputs(name):
    assert get_member_class(name).method == name
    for step in METHODS[name].steps:
        inspect.signature(resolve_name(step.function)).bind(*step.inputs, "settings", "output")


def test_no_method_or_step_shares_a_name_with_another_task_or_plan_output():
    shared = ["check", "ingest", "external", "split", "fine-tune", "blend", "evaluate", "publish"]
    steps = [step.name for method in METHODS.values() for step in method.steps]
    assert sorted(TITLES) == sorted(shared + steps)
    assert not set(METHODS) & {*shared, "parameters"}


@pytest.mark.slow
@pytest.mark.xdist_group("own-workspace")
def test_a_third_method_is_one_module_and_one_registration_line(tmp_path):
    workspace = Workspace.create(tmp_path)
    package = workspace.copy_package()
    shutil.copy(Path(__file__).with_name("toy_method.py"), package / "toy.py")
    registry, last_line = package / "methods.py", '    resolve_name("melaflow.covd.spec:SPEC"),\n'
    new_line = '    resolve_name("melaflow.toy:SPEC"),\n'
    registry.write_text(registry.read_text().replace(last_line, last_line + new_line))

    wait_for_exit(workspace.start("compile", "-ptoy_iterations=3"))
    spec = next(yaml.safe_load_all((tmp_path / "pipeline.yaml").read_bytes()))
    form = spec["root"]["inputDefinitions"]["parameters"]
    assert form["methods"]["defaultValue"] == ["covd", "iaoedtt", "toy"]
    assert form["other_settings"]["defaultValue"] == {"toy_iterations": 3}
    resources = spec["deploymentSpec"]["executors"]["exec-toy"]["container"]["resources"]
    assert (resources["resourceMemoryLimit"], "accelerator" in resources) == ("7Gi", False)

    overrides = ["-pmethods=covd,toy", "-pcovd_epochs=1", "-ptoy_iterations=3"]
    output = workspace.run("--name", "toy", *overrides)
    assert "Train the toy method" in output.stderr
    run = tmp_path / "melaflow-store/runs/toy"
    assert set(json.loads((run / "metrics.json").read_bytes())["models"]) == {
        "covd",
        "toy",
        "final",
    }
    assert '"iterations": 3' in (run / "model/model.json").read_text()
    wait_for_exit(workspace.start("predict", "data/images", "--out", "scores.csv"))
