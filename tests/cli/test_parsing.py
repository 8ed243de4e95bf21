import pytest
import typer
from typer.testing import CliRunner

from melaflow.cli.app import app

SINGLE_VALUED_OPTIONS = [
    (name, option.opts[0])
    for name, command in typer.main.get_command(app).commands.items()
    for option in command.params
    if option.param_type_name == "option" and not (option.multiple or option.is_flag)
]


@pytest.mark.parametrize(("command", "option"), SINGLE_VALUED_OPTIONS)
def test_conflicting_values_are_refused_without_being_shown(command, option):
    result = CliRunner().invoke(app, [command, option, "31337", f"{option}=2"])
    assert result.exit_code == 2
    assert f"{option} takes one value" in result.stderr
    assert "31337" not in result.stderr


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        (["compare", "--out", "a", "--html", "b"], "--out"),
        (["compile", "-p", "seed=1", "--parameter", "seed = 2"], "-p seed"),
    ],
)
def test_a_conflict_is_found_across_aliases_and_among_settings(arguments, name):
    assert f"{name} takes one value" in CliRunner().invoke(app, arguments).stderr


def test_equal_values_repeated_flags_and_an_environment_default_are_accepted(tmp_path):
    arguments = ["runs", "--json", "--json", "--store", str(tmp_path), "--store", str(tmp_path)]
    assert CliRunner().invoke(app, arguments, env={"MELAFLOW_STORE": "other"}).exit_code == 0
