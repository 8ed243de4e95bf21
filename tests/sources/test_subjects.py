import pytest

from melaflow.settings import DataSettings
from melaflow.sources.stream import list_image_files
from melaflow.sources.subjects import read_subjects
from tests.samples import capture_refusal, make_jpeg


def read_directories(*directories, **settings):
    files = list_image_files([str(directory) for directory in directories])
    return read_subjects(files, DataSettings(**settings))


def make_images(*names):
    return {f"{name}.jpg": make_jpeg(index) for index, name in enumerate(names)}


def test_a_table_without_labels_gives_ids_as_they_are_spelled(source):
    table = "File;Patient ID;Lesion;Site\na;Pb7;1;Back\nb;PB7;1;Back\nc;Pb7;2;\nd;Q;1;\n"
    a, b, c, d, e = read_directories(source(make_images(*"abcde") | {"visits.csv": table}))
    assert (a.patient, a.lesion, a.site, e.patient) == ("Pb7", "1", "back", "")
    assert a.lesion_key == b.lesion_key
    assert len({a.lesion_key, c.lesion_key, d.lesion_key, e.lesion_key}) == 4
    assert a.group_key == c.group_key != d.group_key != e.group_key


def test_equal_lesion_numbers_in_two_tables_are_two_lesions(source):
    files = make_images("monday/a", "tuesday/b")
    files |= {"monday/t.csv": "image,lesion_id\na,1\n", "tuesday/t.csv": "image,lesion_id\nb,1\n"}
    a, b = read_directories(source(files))
    assert a.lesion == b.lesion == "1"
    assert a.lesion_key != b.lesion_key


def test_paths_give_ids_within_their_own_source(source):
    files = make_images("Patient 1/lesion 1/a", "Patient 1/lesion 1/b", "Patient 1/lesion 2/c")
    a, b, c, other, _, _ = read_directories(source(files), source(files, "other"))
    assert a.lesion_key == b.lesion_key != c.lesion_key
    assert a.group_key == c.group_key != other.group_key


def test_a_setting_names_an_unusual_column(source):
    directory = source(make_images(*"ab") | {"t.csv": "image,who\na,x\nb,x\n"})
    assert [each.patient for each in read_directories(directory, patient_column="who")] == ["x"] * 2
    assert "'whom' is in no" in capture_refusal(read_directories, directory, patient_column="whom")


@pytest.mark.parametrize(
    ("table", "message"),
    [("image,patient_id\na,P1\nb,ditto\n", "first row"), ("image,patient_id\na,1,2\n", "t.csv")],
)
def test_doubtful_ids_are_refused(source, table, message):
    directory = source(make_images(*"ab") | {"t.csv": table})
    assert message in capture_refusal(read_directories, directory)
