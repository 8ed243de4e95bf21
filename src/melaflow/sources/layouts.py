"""The conventions of published data sets and export tools, declared as one `Layout` each.

The reader applies every layout to every source, since users mix and rename their downloads. A rule
must therefore be specific enough to match no other data.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

ISIC_ID = r"isic_\d{7}"
HAM10000_IDS = ("isic_0024306", "isic_0034320")
_CC0 = "CC0 (public domain), https://creativecommons.org/publicdomain/zero/1.0/"
_BY_NC = "CC BY-NC 4.0 (no commercial use), https://creativecommons.org/licenses/by-nc/4.0/"
_ISIC = "the International Skin Imaging Collaboration"
_VIENNA = "P. Tschandl, C. Rosendahl and H. Kittler, ViDIR Group, Medical University of Vienna"


@dataclass(frozen=True, kw_only=True)
class Layout:
    """Patterns match lower-case text. In a column name, spaces and punctuation are removed too.

    A role in `columns` is a key of `FIELD_PATTERNS` in columns.py, or one of `label`,
    `fallback_label`, `other_class` (one-hot), `hierarchy` (ends in its level) and `label_detail`.
    """

    title: str = ""
    alias: str = ""  # The data set's other name.
    license: str = _BY_NC
    credit: str = _ISIC
    # For `melaflow fetch`. Labels come first, so that a run on a partial download is refused.
    files: tuple[str, ...] = ()
    run_option: str = "--data "
    columns: dict[str, str] = field(default_factory=dict)  # Role: pattern of column names.
    labels: dict[str, str] = field(default_factory=dict)  # Spelling: diagnosis.
    # Pattern in a hierarchy's level 2: diagnosis, or None for an unknown label. The first applies.
    categories: dict[str, str | None] = field(default_factory=dict)
    # Column that is no label: pattern that starts another column's name or a modality.
    non_labels: dict[str, str] = field(default_factory=dict)
    # Set of one-hot classes: diagnosis of a row of zeros.
    implied_classes: dict[frozenset[str], str] = field(default_factory=dict)
    submission_header: str = ""  # Pattern of a submission template's comma-separated header.
    id_range: tuple[str, ...] = ()  # First and last ISIC id of images that need a lesion id.
    lesion_tables: str = ""  # The files that have those lesion ids.
    clinic_lesion_id: str = ""  # Pattern that starts a lesion id with the name of its clinic.
    optional_id: str = ""  # Case-sensitive pattern of ids whose column has blanks by design.
    resized_suffix: str = ""  # Pattern after an ISIC id, in the stem of the same image.
    copy_suffix: str = ""  # Pattern that ends the stem of an augmented copy.
    overlay_suffix: str = ""  # Pattern that ends the stem of an annotation image, which is ignored.
    url_prefix: str = ""  # Pattern before the path in a table cell.
    name_prefix: str = ""  # Pattern before the file name in a table cell.
    flatten_record: Callable[[Any], list[Any]] | None = None  # From a JSON object to table rows.


def _flatten_label_studio_task(task: Any) -> list[Any]:
    """Return one row per annotation of `task`, and any other JSON object unchanged."""
    if not isinstance(task.get("data"), dict) or not isinstance(task.get("annotations"), list):
        return [task]
    choices = [
        {
            result.get("from_name", "choice"): result["value"]["choices"]
            for result in annotation.get("result") or []
            if "choices" in result.get("value", {})
        }
        for annotation in task["annotations"]
        if not annotation.get("was_cancelled")
    ]
    return [task["data"] | choice for choice in choices or [{}]]


LAYOUTS = {
    "isic-archive": Layout(
        columns={
            "image": "isic(id|name|file|filename)",
            "site": "anatomsite(general|generalchallenge|1)?",
            "confirmation": "diagnosisconfirmtype",
            "fallback_label": "benignmalignant",
            "hierarchy": "diagnosis[123]",
            "label_detail": "(diagnosis|mel|nevus).*",
        },
        categories={
            "^(?=.*collision).*(melanoma|malignant melanocytic|at least one malignant)": "skip",
            "melanoma|malignant melanocytic|at least one malignant": None,
            "proliferation|pigmentation|cyst|hemorrhagic|inflammatory|exogenous|mast": "other",
            "other": "other",
        },
        optional_id=r"I[LP]_\d{7}",
    ),
    "isic2017": Layout(
        title="ISIC 2017, training images with masks",
        license=_CC0,
        files=(
            "2017/ISIC-2017_Training_Part3_GroundTruth.csv",
            "2017/ISIC-2017_Training_Part1_GroundTruth.zip",
            "2017/ISIC-2017_Training_Data.zip",
        ),
        implied_classes={frozenset({"mel", "bkl"}): "nv"},
        overlay_suffix="_superpixels",
    ),
    "isic2018": Layout(
        title="ISIC 2018 Task 3, training images (HAM10000)",
        alias="HAM10000",
        credit=_VIENNA,
        files=(
            "2018/ISIC2018_Task3_Training_GroundTruth.zip",
            "2018/ISIC2018_Task3_Training_LesionGroupings.csv",
            "2018/ISIC2018_Task3_Training_Input.zip",
        ),
        id_range=HAM10000_IDS,
        lesion_tables="ISIC2018_Task3_Training_LesionGroupings.csv or HAM10000_metadata",
    ),
    "isic2018-test": Layout(
        title="ISIC 2018 Task 3, test images",
        credit=f"{_VIENNA}, and {_ISIC}",
        files=("2018/ISIC2018_Task3_Test_GroundTruth.zip", "2018/ISIC2018_Task3_Test_Input.zip"),
        run_option="--data SOURCE -p external_data=",
    ),
    "isic2018-masks": Layout(
        title="ISIC 2018 Task 1, training images with masks and no labels",
        license=_CC0,
        files=(
            "2018/ISIC2018_Task1_Training_GroundTruth.zip",
            "2018/ISIC2018_Task1-2_Training_Input.zip",
        ),
        run_option="--data SOURCE -p masks=",
        overlay_suffix=r"_attribute_\w+",
    ),
    "isic2019": Layout(
        title="ISIC 2019, training images (HAM10000, BCN20000 and MSK)",
        credit=f"Hospital Clínic de Barcelona; {_VIENNA}; and {_ISIC}",
        files=(
            "2019/ISIC_2019_Training_GroundTruth.csv",
            "2019/ISIC_2019_Training_Metadata.csv",
            "2019/ISIC_2019_Training_Input.zip",
        ),
        columns={"other_class": "unk"},
        clinic_lesion_id=r"(ham|bcn|msk)(?=\d?_)",
        resized_suffix="_downsampled",
    ),
    "isic2020": Layout(
        title="ISIC 2020, training images",
        files=("2020/ISIC_2020_Training_GroundTruth_v2.csv", "2020/ISIC_2020_Training_JPEG.zip"),
        submission_header="imagename,target",
    ),
    "isic2024": Layout(
        columns={"hierarchy": "iddx[123]", "label_detail": "iddx.*"},
        non_labels={"target": "iddx|tbp"},  # It also covers carcinomas.
        submission_header="isicid,target",
    ),
    "milk10k": Layout(
        title="MILK10k, training images",
        credit="the MILK study team",
        files=(
            "milk10k/MILK10k_Training_GroundTruth.csv",
            "milk10k/MILK10k_Training_Metadata.csv",
            "milk10k/MILK10k_Training_Supplement.csv",
            "milk10k/MILK10k_Training_Input.zip",
        ),
        labels={"sccka": "scc", "ben_oth": "other", "mal_oth": "other", "inf": "other"},
    ),
    "pad-ufes-20": Layout(labels={"nev": "nv", "ack": "akiec", "sek": "bkl"}),
    "roboflow": Layout(copy_suffix=r"(_(jpe?g|png|bmp|tiff?|webp))?\.rf\.[0-9a-z]{16,}"),
    "label-studio": Layout(
        url_prefix=r".*\?d=", name_prefix="[0-9a-f]{8}-", flatten_record=_flatten_label_studio_task
    ),
}


def list_values(name: str) -> list[Any]:
    """Return the field `name` of each layout that sets it."""
    return [value for layout in LAYOUTS.values() if (value := getattr(layout, name))]


def list_items(name: str) -> list[tuple[Any, Any]]:
    """Return the items of the dict field `name` of all layouts."""
    return [item for mapping in list_values(name) for item in mapping.items()]


def join_patterns(name: str) -> str:
    """Return a pattern that matches the field `name` of any layout."""
    return f"(?:{'|'.join(list_values(name))})"


def format_downloads() -> str:
    """Return the names that `melaflow fetch` accepts."""
    downloads = [(name, layout.alias) for name, layout in LAYOUTS.items() if layout.files]
    return ", ".join(f"{name} ({alias})" if alias else name for name, alias in downloads)
