import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from typer.testing import CliRunner

from melaflow import Refusal, resource_errors
from melaflow.cli import legacy_outputs
from melaflow.cli.app import app
from melaflow.cli.outputs import HTML_PAGE, PIPELINE_YAML, SCORES_CSV, Output


@pytest.mark.parametrize(
    "command", [["predict", "."], ["evaluate", "--data", "."], ["compare", "a", "b"], ["compile"]]
)
def test_no_command_overwrites_an_unrelated_file(command, tmp_path):
    labels = tmp_path / "labels.csv"
    labels.write_text("image,dx\n")
    result = CliRunner().invoke(app, [*command, "--out", str(labels)])
    assert result.exit_code == 1
    assert "no earlier output" in " ".join(result.output.split())
    assert labels.read_text() == "image,dx\n"


def test_an_earlier_output_is_replaced_atomically_and_through_its_symlink(tmp_path):
    real, link = tmp_path / "real", tmp_path / "link"
    Output(real, HTML_PAGE).write("scores: old")
    link.symlink_to(real)
    with pytest.raises(KeyboardInterrupt), Output(link, HTML_PAGE).open() as file:
        file.write("scores: ha")
        raise KeyboardInterrupt
    assert real.read_text().startswith("scores: old<!--")
    Output(link, HTML_PAGE).write("scores: new")
    assert real.read_text().startswith("scores: new<!--")
    assert sorted(tmp_path.iterdir()) == [link, real]
    assert link.is_symlink()


def test_a_pipe_is_written_to_and_stays_a_pipe(tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    with ThreadPoolExecutor(1) as pool:
        received = pool.submit(pipe.read_text)
        Output(pipe, HTML_PAGE).write("scores")
        assert received.result() == "scores"
    assert pipe.is_fifo()


def test_an_unwritable_path_is_named_in_the_error(tmp_path):
    (tmp_path / "file").touch()
    with (
        pytest.raises(Refusal, match="file/pictures: Not a directory"),
        resource_errors.translate_resource_errors(),
    ):
        (tmp_path / "file" / "pictures").mkdir()


SCORES = (
    "path,image_id,probability,flagged,error,unfamiliar\n"
    "/a.jpg,a,0.10000000149011612,False,,False\n"
    "/b.jpg,b,0.699999988079071,True,,False\n"
    "/c.jpg,c,0.8999999761581421,True,,False\n"
    '/d.jpg,d,,,"damaged, or no image",\n'
)
SCORES_WITH_RUN = SCORES.replace("\n", ",first,0.5\n").replace("first,0.5", "run,threshold", 1)
LEGACY_PAGE = (
    '<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n<meta name="viewport">\n'
    "<title>a · b · melaflow</title>\n<footer>melaflow is a research tool, not a medical device. "
    "An image that is not flagged for melanoma may still show a melanoma or another cancer."
    "</footer>\n</main>\n</body>\n</html>"
)


def replace_in_file(path, old, new):
    content = path.read_bytes()
    assert old.encode() in content
    path.write_bytes(content.replace(old.encode(), new.encode(), 1))


def assert_refused(path, output_format, text="new"):
    content = path.read_bytes()
    with pytest.raises(Refusal, match="--overwrite"):
        Output(path, output_format).write(text)
    assert path.read_bytes() == content


@pytest.mark.parametrize("output_format", [HTML_PAGE, PIPELINE_YAML, SCORES_CSV])
def test_an_edited_output_needs_overwrite(tmp_path, output_format):
    path = tmp_path / "out"
    Output(path, output_format).write("first\n")
    Output(path, output_format).write(SCORES)
    replace_in_file(path, ",,False", ",,True")
    assert_refused(path, output_format)
    Output(path, output_format, overwrite=True).write("third\n")
    Output(path, output_format).write("fourth\n")
    assert path.read_text().startswith("fourth\n")
    assert not list(tmp_path.glob("*.bak"))


def test_scores_stay_a_plain_csv_and_are_not_replaced_by_a_page(tmp_path):
    Output(tmp_path / "scores.csv", SCORES_CSV).write(SCORES)
    assert (tmp_path / "scores.csv").read_text() == SCORES
    assert_refused(tmp_path / "scores.csv", HTML_PAGE)


def test_a_file_that_appears_during_the_work_is_kept(tmp_path):
    path = tmp_path / "scores.csv"
    with pytest.raises(Refusal, match="--overwrite"), Output(path, SCORES_CSV).open():
        path.write_text("notes")
    assert path.read_text() == "notes"


@pytest.mark.parametrize(
    ("output_format", "text"),
    [(SCORES_CSV, SCORES), (SCORES_CSV, SCORES_WITH_RUN), (HTML_PAGE, LEGACY_PAGE)],
)
def test_an_output_without_a_checksum_is_replaced_and_backed_up(tmp_path, output_format, text):
    path = tmp_path / "out"
    path.write_text(text)
    Output(path, output_format).write("new")
    assert path.read_text().startswith("new")
    assert (tmp_path / "out.1.bak").read_text() == text


@pytest.mark.parametrize(
    ("output_format", "text", "old", "new"),
    [
        (SCORES_CSV, SCORES, "unfamiliar\n", "unfamiliar,notes\n"),
        (SCORES_CSV, SCORES, ",,False\n", ",,False,call back\n"),
        (SCORES_CSV, SCORES, "False,,", "False,call back,"),
        (SCORES_CSV, SCORES, "0.699999988079071", "0.7"),
        (SCORES_CSV, SCORES, "421,True", "421,False"),
        (SCORES_CSV, SCORES, "071,True", "071,False"),
        (SCORES_CSV, SCORES, ",b,", ",Smith,"),
        (SCORES_CSV, SCORES_WITH_RUN, "first,0.5", "first,0.4"),
        (HTML_PAGE, LEGACY_PAGE, "</body>", "<p>Note</p></body>"),
        (HTML_PAGE, LEGACY_PAGE, "a · b · melaflow", "My page"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_an_edited_output_without_a_checksum_is_kept(tmp_path, output_format, text, old, new):
    path = tmp_path / "out"
    path.write_text(text)
    replace_in_file(path, old, new)
    assert_refused(path, output_format, text)


def test_an_edit_is_found_although_the_new_scores_have_more_columns(tmp_path):
    (tmp_path / "out").write_text(SCORES.replace("071,True", "071,False"))
    assert_refused(tmp_path / "out", SCORES_CSV, SCORES_WITH_RUN)


def test_a_pipeline_without_a_checksum_is_recognised_unless_edited(tmp_path, monkeypatch):
    def compile_without_checksum(*arguments):
        path = tmp_path / f"{len(arguments)}.yaml"
        assert CliRunner().invoke(app, ["compile", "--out", str(path), *arguments]).exit_code == 0
        path.write_text(path.read_text().rpartition("# melaflow sha256:")[0])
        return path

    digest = legacy_outputs._compute_pipeline_digest(compile_without_checksum().read_text())
    assert digest
    monkeypatch.setattr(legacy_outputs, "_PIPELINE_DIGESTS", [digest])
    path = compile_without_checksum("--image", "mine", "-p", "seed=77")
    text = path.read_text()
    assert legacy_outputs.is_pipeline(path)
    for old, new in [
        ("defaultValue: 77", "defaultValue: 78"),
        ("image: mine", "image: other"),
        ("maxRetryCount: 3", "maxRetryCount: 4"),
        ("components:\n", "components:  # reviewed\n"),
    ]:
        path.write_text(text)
        replace_in_file(path, old, new)
        assert_refused(path, PIPELINE_YAML)
