"""Label parsing: the diagnoses, their usual spellings, and the user's `label_map`."""

import difflib
import re
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache

from melaflow.errors import Refusal, suggest_nearest_name
from melaflow.sources import layouts

DIAGNOSIS_NAMES = {
    "mel": "Melanoma",
    "nv": "Nevus",
    "bcc": "Basal cell carcinoma",
    "akiec": "Actinic keratosis or Bowen's disease",
    "bkl": "Keratosis or lentigo",
    "df": "Dermatofibroma",
    "vasc": "Vascular lesion",
    "scc": "Squamous cell carcinoma",
    "other": "Other than melanoma",
}
DIAGNOSES = tuple(DIAGNOSIS_NAMES)
# The diagnosis of a blank or skipped label. Its image is left out.
UNLABELLED = "skip"

# "Malignant" is missing on purpose: it also covers carcinomas.
_SPELLINGS = {
    "mel": """melanomas, melanom, mélanome, malignant melanoma, malignes melanom, melanoma in situ,
        in situ melanoma, invasive melanoma, melanoma invasive, melanoma nos, cutaneous melanoma,
        melanoma metastasis, metastatic melanoma, nodular melanoma, superficial spreading melanoma,
        lentigo maligna, lentigo maligna melanoma, acral melanoma, acral lentiginous melanoma,
        amelanotic melanoma, desmoplastic melanoma,
        malignant melanocytic proliferations (melanoma)""",
    "nv": """nevi, naevus, naevi, mole, melanocytic nevus, melanocytic nevi,
        melanocytic naevus, melanocytic naevi, benign nevus, common nevus, atypical nevus,
        dysplastic nevus, dysplastic naevus, clark nevus, blue nevus, spitz nevus, reed nevus,
        compound nevus, junctional nevus, dermal nevus, intradermal nevus, congenital nevus,
        benign melanocytic proliferations""",
    "bcc": "basalioma",
    "akiec": """ak, actinic keratosis, actinic keratoses, solar or actinic keratosis,
        bowen's disease, intraepithelial carcinoma, squamous cell carcinoma in situ""",
    "bkl": """sk, seborrheic keratosis, seborrhoeic keratosis, seborrheic keratoses,
        benign keratosis, benign keratosis-like lesions, pigmented benign keratosis, solar lentigo,
        lichenoid keratosis, lichen planus like keratosis, lentigo nos""",
    "df": "dermatofibromas",
    "vasc": "vascular lesions, angioma, hemangioma, haemangioma, angiokeratoma, pyogenic granuloma",
    "scc": "squamous cell carcinoma nos, squamous cell carcinoma invasive, keratoacanthoma",
    "other": """others, benign, non-melanoma, not melanoma, no melanoma, non-mel, not mel,
        atypical melanocytic proliferation, cafe-au-lait macule, lentigo simplex, scar, wart""",
    UNLABELLED: ", unknown, unlabelled, unlabeled, n/a, nan, null",
}
# A label made of a diagnosis and only these qualifiers is that diagnosis.
_QUALIFIED = {
    "mel": (
        "melanomas?",
        "superficial|spreading|nodular|acral|lentiginous|lentigo|maligna|malignant|cutaneous|nail|"
        "subungual|mucosal|amelanotic|desmoplastic|na?evoid|spitzoid|invasive|in|situ|primary|"
        "recurrent|metastatic|metastasis|nos|ssm|nm|alm|lmm|mm|mis|mel",
    ),
    "nv": (
        "na?ev(us|i)",
        "melanocytic|nevocytic|benign|common|atypical|dysplastic|clark|blue|spitz|reed|halo|acral|"
        "compound|junctional|dermal|intradermal|congenital|combined|recurrent|spilus|nos|nv",
    ),
}
_THICKNESS = re.compile(r"((less|more) than )?[\d.,]+( to [\d.,]+)? ?mm\b")
_MELANOMA_HINT = re.compile(
    r"m[eé]lanom|меланом|malign|hutchinson|\b(mel|mm|mis|lm|lmm|ssm|nm|alm|c43\d*|d03\d*)\b"
)
WILDCARD = "*"
_BINARY_LABELS = {
    **dict.fromkeys(["1", "true", "yes", "y", "positive", "wahr", "ja", "vrai", "oui"], "mel"),
    **dict.fromkeys(["0", "false", "no", "n", "negative", "falsch", "nein", "faux"], "other"),
    "non": "other",
}


def normalize_integer(text: str) -> str:
    """`7` for a spreadsheet's `7.0` or `7,00`; anything else as it is."""
    match = re.fullmatch(r"(\d+)[.,]0{1,2}", text)
    return match[1] if match else text


@lru_cache(maxsize=4096)
def normalize_label(text: str) -> str:
    """`text` without case, accents, spaces and punctuation. A number in its shortest form."""
    text = unicodedata.normalize("NFKD", text).casefold().strip()
    if re.fullmatch(r"[-−]?[\d.,]*\d(e[-+]\d+)?", text):
        with suppress(ValueError):
            return f"{float(text.replace(',', '.')):.15g}"
        return text
    # "melanoma?" and "melanoma -" are not "melanoma".
    return re.sub(r"[^\w?+]|_", "", text) + ("-" if text[1:].endswith("-") else "")


_MEANINGS = {
    normalize_label(spelling): meaning
    for meaning, spellings in _SPELLINGS.items()
    for spelling in [meaning, DIAGNOSIS_NAMES.get(meaning, ""), *spellings.split(",")]
} | {normalize_label(spelling): meaning for spelling, meaning in layouts.list_items("labels")}


def split_words(text: str) -> list[str]:
    """Return the lower-case words of `text`, also splitting camelCase."""
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).casefold())


@lru_cache(maxsize=4096)
def _parse_qualified_label(label: str) -> str | None:
    text = _THICKNESS.sub("", label.casefold())
    if re.search(r"[?+/]|-\s*$", text):
        return None
    words = split_words(text)
    for diagnosis, (noun, qualifiers) in _QUALIFIED.items():
        others = [word for word in words if not re.fullmatch(noun, word)]
        if len(others) < len(words) and all(re.fullmatch(qualifiers, word) for word in others):
            return diagnosis
    return None


def may_be_melanoma(label: str) -> bool:
    """Return whether an unknown `label` mentions, abbreviates or misspells melanoma."""
    words = [word for word in split_words(label) if word != "melasma"]
    return bool(
        _MELANOMA_HINT.search(" ".join(words))
        or difflib.get_close_matches("melanoma", words, cutoff=0.75)
    )


class Vocabulary:
    """The labels that melaflow knows, and those of `label_map`, which come first."""

    def __init__(self, label_map: Iterable[str] = ()) -> None:
        self._mapped: dict[str, str] = {}
        self._default: str | None = None
        for entry in label_map:
            label, _, target = entry.rpartition("=")
            if not label.strip() or not target.strip():
                raise Refusal(f"label_map: write {entry!r} as LABEL=DIAGNOSIS, as in MM=melanoma.")
            meaning = parse_binary_label(target) or _MEANINGS.get(normalize_label(target))
            if meaning is None:
                hint = suggest_nearest_name(target, [*DIAGNOSES, "melanoma", "nevus", UNLABELLED])
                raise Refusal(f"label_map: {target!r} in {entry!r} is not a diagnosis. {hint}")
            if label.strip() == WILDCARD:
                if meaning == "mel":
                    raise Refusal(f"label_map: {entry!r} is not allowed. List the melanoma labels.")
                self._default = meaning
            elif self._mapped.setdefault(normalize_label(label), meaning) != meaning:
                raise Refusal(f"label_map gives {label!r} two meanings. Keep one.")

    def get_mapping(self, label: str) -> str | None:
        return self._mapped.get(normalize_label(label))

    def parse_diagnosis(self, label: str) -> str | None:
        """The diagnosis that `label` names, UNLABELLED, or None if it is not known."""
        return (
            self.get_mapping(label)
            or _MEANINGS.get(normalize_label(label))
            or _parse_qualified_label(label)
        )

    def parse_label(self, label: str, allow_binary: bool = False) -> str | None:
        """Like `parse_diagnosis`, but fall back on a yes or no, and then on the wildcard."""
        binary = parse_binary_label(label) if allow_binary else None
        return self.parse_diagnosis(label) or binary or self._get_default(label)

    def _get_default(self, label: str) -> str | None:
        """Return the wildcard's meaning for an unknown `label`, unless that may be a melanoma."""
        if self._default in (None, UNLABELLED):
            return self._default
        # Any class number may be melanoma until label_map says which one is.
        is_unresolved_number = not re.search(r"[^\W\d]", label) and not any(
            key.isdigit() and meaning == "mel" for key, meaning in self._mapped.items()
        )
        return None if is_unresolved_number or may_be_melanoma(label) else self._default


def parse_binary_label(label: str) -> str | None:
    """Return `mel` for a 1 or a yes, and `other` for a 0 or a no."""
    return _BINARY_LABELS.get(normalize_label(label))


def is_binary(values: Iterable[str]) -> bool:
    """Return whether there is a filled cell, and each one is a yes or a no."""
    filled = set(values) - {""}
    return bool(filled) and all(map(parse_binary_label, filled))


def merge_diagnoses(diagnoses: Iterable[str]) -> str | None:
    """Return the most specific of `diagnoses`, or None if they differ on melanoma."""
    distinct = set(diagnoses) - {UNLABELLED}
    if "mel" in distinct and len(distinct) > 1:
        return None
    return min(distinct, key=DIAGNOSES.index, default=UNLABELLED)
