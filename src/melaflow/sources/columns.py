"""The role of each column of a table, as far as its name determines it."""

import re
from dataclasses import dataclass, field
from functools import lru_cache

from melaflow.settings import DataSettings
from melaflow.sources import layouts
from melaflow.sources.labels import UNLABELLED, Vocabulary, normalize_label

# Values of patient_column and lesion_column that are not column names.
NO_COLUMN, FROM_DIRECTORY = "none", "folder"
ID_WORD = "(id|ids|no|nr|num|number|nummer|code|key|identifier|ref|reference|uid|uuid|pseudonym)"
PATIENT_WORD = "pa[tcz]ient(e|en)?"
_IMAGE_WORD = "(image|img|photo|picture|file|bild|foto)"
# The names of each field, as patterns on the normalized name. An earlier pattern wins.
FIELD_PATTERNS = {
    "image": [
        "(image|img|file)?path",
        "(image|img|photo|picture)(id|name|file|filename)",
        "images?|img|photo|picture|file(name)?",
        "id|name",
        f".*filename|.*{_IMAGE_WORD}({ID_WORD}|name|path|url|uri)",
    ],
    "patient": [
        f"(pat|pt|subject|participant|.*{PATIENT_WORD}){ID_WORD}|{ID_WORD}(de|du)?{PATIENT_WORD}",
        f"{PATIENT_WORD}|subject|mrn|pid|(medicalrecord|nhs|chart|person|subj){ID_WORD}"
        "|hospital(no|nr|num|number)",
        "patientname",
    ],
    "lesion": [f"lesion{ID_WORD}", f"case{ID_WORD}", "lesion|case"],
    "sex": ["(patient)?(sex|gender)"],
    "age": ["(patient)?age(approx|approximate|years|inyears)?"],
    "site": ["locali[sz]ation|(body|anatomical)?site", "bodyregion"],
    "source": ["dataset|source|clinic|hospital", "attribution"],
    "confirmation": ["dxtype"],
    "modality": ["(image|img|photo|picture|acquisition|capture)type|(image|imaging)?modality"],
}
_LABELS = "dx|diagnos(is|e)|(class)?labels?|class(name)?|category|target|groundtruth|ismelanoma"
# Only melaflow's own tables have these. A store kept beside the data is not data.
OUTPUT_COLUMNS = {"contenthash", "flagged"}


@dataclass
class Columns:
    """Indexes into `header`. `column_inference` completes them from the cells.

    `labels` hold a word or a yes or no. `one_hot` holds a 1 under the image's diagnosis, and
    `unknown_classes` are one-hot columns whose name is not a known label. `hierarchy` is the
    ISIC Archive's diagnosis_1 to diagnosis_3, by level. `secondary_labels` hold diagnoses under
    another name: they are checked against the label, and used where there is no other label.
    """

    header: list[str]
    fields: dict[str, int] = field(default_factory=dict)
    labels: list[int] = field(default_factory=list)
    one_hot: dict[int, str] = field(default_factory=dict)
    hierarchy: dict[int, int] = field(default_factory=dict)
    unknown_classes: list[int] = field(default_factory=list)
    secondary_labels: list[int] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.names = [normalize_label(cell) for cell in self.header]

    @property
    def label_columns(self) -> list[int]:
        return [*self.labels, *self.one_hot, *self.unknown_classes, *self.hierarchy.values()]

    @property
    def used(self) -> dict[str, str]:
        """The role of each column that is read, by its name in the file."""
        roles = {index: role for role, index in self.fields.items()}
        roles |= dict.fromkeys(self.secondary_labels, "checked against the label")
        roles |= dict.fromkeys(self.label_columns, "label")
        return {self.header[index]: roles[index] for index in sorted(roles)}

    @property
    def ignored(self) -> list[str]:
        used = self.used
        return [name for name in self.header if name and name not in used]

    @property
    def unassigned(self) -> list[int]:
        assigned = {*self.fields.values(), *self.label_columns, *self.secondary_labels}
        return [index for index in range(len(self.header)) if index not in assigned]

    def count_named_labels(self) -> int:
        """Count the label columns that have a name such as `label`, and not a diagnosis's."""
        named = [i for i in self.labels if not Vocabulary().parse_diagnosis(self.header[i])]
        return len(self.hierarchy) + len(named)

    def find_index(self, name: str) -> int | None:
        """Return the index of the column called `name`, or None if it is blank or absent."""
        normalized = normalize_label(name)
        return self.names.index(normalized) if name and normalized in self.names else None


@lru_cache(maxsize=4096)
def list_layout_roles(name: str) -> list[str]:
    """Return the roles that the layouts declare for the normalized column name `name`."""
    return [role for role, pattern in layouts.list_items("columns") if re.fullmatch(pattern, name)]


@lru_cache(maxsize=4096)
def rank_column_name(role: str, name: str) -> int | None:
    """Return the index of the first pattern of `role` that `name` matches."""
    name = normalize_label(name)
    ranks = [i for i, pattern in enumerate(FIELD_PATTERNS[role]) if re.fullmatch(pattern, name)]
    if role in list_layout_roles(name):  # It ranks first, except that a path column beats it.
        ranks.append(1 if role == "image" else 0)
    return min(ranks, default=None)


def find_columns(row: list[str], settings: DataSettings) -> Columns:
    """Return the roles that the cells of `row` would have as column names."""
    columns = Columns([cell.strip() for cell in row])
    configured = {
        "image": settings.image_column,
        "patient": settings.patient_column,
        "lesion": settings.lesion_column,
    }
    for role, name in configured.items():
        if (index := columns.find_index(name)) is not None:
            columns.fields[role] = index
    if (label_index := columns.find_index(settings.label_column)) is not None:
        columns.labels = [label_index]
    # A patient or lesion id may also be the file name.
    taken = {*columns.labels, *(i for role, i in columns.fields.items() if role != "image")}
    for role in [role for role in FIELD_PATTERNS if role not in columns.fields]:
        ranked = [
            (rank, index)
            for index, name in enumerate(columns.header)
            if index not in taken and (rank := rank_column_name(role, name)) is not None
        ]
        # `none` for one source must not discard the explicit patient_id of another.
        is_disabled = normalize_label(configured.get(role, "")) == NO_COLUMN
        if ranked and (not is_disabled or min(ranked)[0] == 0):
            columns.fields[role] = min(ranked)[1]
    if not columns.labels:
        _find_label_columns(columns)
    return columns


def _find_label_columns(columns: Columns) -> None:
    names = {index: columns.names[index] for index in columns.unassigned}
    roles = {index: list_layout_roles(name) for index, name in names.items()}
    labels = [i for i in names if re.fullmatch(_LABELS, names[i]) or "label" in roles[i]]
    hierarchy = {int(names[i][-1]): i for i in names if "hierarchy" in roles[i]}
    parse = Vocabulary().parse_diagnosis
    classes = {i: "other" if "other_class" in roles[i] else parse(columns.header[i]) for i in names}
    one_hot = {i: code for i, code in classes.items() if code and code != UNLABELLED}
    # Without a melanoma column, zeros say nothing about melanoma.
    if "mel" not in one_hot.values():
        one_hot = {}
    elif len(one_hot) == 1:
        labels, one_hot = [*labels, *one_hot], {}
    if not (labels or one_hot or hierarchy):
        labels = [i for i in names if "fallback_label" in roles[i]]
    columns.labels, columns.one_hot, columns.hierarchy = labels, one_hot, hierarchy
