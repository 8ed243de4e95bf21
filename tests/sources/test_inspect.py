import json

from typer.testing import CliRunner

from melaflow.cli.app import app
from tests.samples import MASK, make_clinic_files, make_jpeg


def run_inspect(*arguments):
    return CliRunner().invoke(app, ["inspect", *map(str, arguments)])


def test_json_is_the_summary_that_ingest_gives(source, read):
    files = make_clinic_files(120) | {
        "a0_mask.png": MASK,
        "a1.jpg": b"invalid",
        "a4.jpg": make_jpeg(2),
        "x.jpg": b"?",
    }
    summary = json.loads(run_inspect(source(files), "--json").stdout)
    counts = [summary[name] for name in ("images", "melanomas", "groups", "masks", "skipped")]
    assert counts == [119, 60, 118, 1, 2]
    assert summary == read(source(files)).summary


def test_the_text_shows_what_was_parsed_and_keeps_names_as_text(source):
    result = run_inspect(source(make_clinic_files() | {"[red]\x1b[2J.jpg": make_jpeg(9)}))
    assert result.exit_code == 0
    for part in ("4, of which 2 melanomas", "label: label", "[red]\\x1b[2J.jpg", "not to train on"):
        assert part in result.stdout


def test_bad_data_gets_one_message_and_settings_resolve_it(source):
    directory = source({"MM/a.jpg": make_jpeg(0), "nevus/b.jpg": make_jpeg(1)})
    result = run_inspect(directory, "--json")
    assert (result.exit_code, result.stdout) == (1, "")
    assert "'MM'" in result.stderr
    assert (
        json.loads(run_inspect(directory, "--json", "-p", "label_map=MM=mel").stdout)["melanomas"]
        == 1
    )


def test_a_column_that_isn_t_read_is_named(source):
    directory = source({"a.jpg": make_jpeg(0), "labels.csv": "image,label,Akte\na,melanoma,17\n"})
    assert "not read: Akte" in run_inspect(directory).stdout
