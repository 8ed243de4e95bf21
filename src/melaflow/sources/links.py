"""Links: the hashed patient, lesion, ISIC and file-name ids through which images form groups.

A link is `KIND:HASH`. An id that is only a serial number has the suffix `@SCOPE`, which identifies
the source that numbered it. In a store, `KIND#HASH` is that hash again, under the store's key.
"""

import hashlib
import hmac
from collections import defaultdict
from collections.abc import Iterable, Mapping, Set
from itertools import product

from melaflow.errors import Refusal

SCOPED_KINDS = ("patient", "lesion")
PATIENT_IDS_REMEDY = (
    "Set patient_ids=shared if an equal number is the same patient, as in two exports of one "
    "clinic, or patient_ids=per_source if each clinic numbers its own"
)

LinkedImage = tuple[str, Iterable[str]]
"""A fingerprint of an image's bytes, and its links."""


def hash_id(kind: str, value: str) -> str:
    return f"{kind}:{_hash_text(f'melaflow {kind} {value}')[:24]}"


def add_scope(link: str, source: str) -> str:
    return f"{link}@{_hash_text(source.casefold())[:8]}"


def remove_scope(link: str) -> str:
    return link.partition("@")[0]


def apply_key(link: str, key: bytes) -> str:
    """`link` as a keyed hash. ISIC ids are public, and stay comparable without the key."""
    hashed, at, scope = link.partition("@")
    kind, is_plain, _ = hashed.partition(":")
    if not is_plain or kind == "isic":
        return link
    return f"{kind}#{hmac.digest(key, hashed.encode(), 'sha256').hex()[:24]}{at}{scope}"


def restore_links(keyed: Iterable[str], known: Mapping[str, str]) -> list[str]:
    """`keyed`, with each hash that is in `known` replaced by its value there."""
    parts = (link.partition("@") for link in keyed)
    return [f"{known.get(hashed, hashed)}{at}{scope}" for hashed, at, scope in parts]


def overlap_mostly(first: Set[str], second: Set[str]) -> bool:
    """Whether two sets of links share as many ids as two independent numberings from 1 would."""
    for kind in SCOPED_KINDS:
        a, b = ({link for link in links if link.startswith(kind)} for links in (first, second))
        if len(a & b) > min(len(a), len(b)) / 2:
            return True
    return False


def align_scopes(
    reference: Iterable[LinkedImage], images: Iterable[LinkedImage], patient_ids: str
) -> list[list[str]]:
    """The links of `images`, and with them those of `reference` that denote the same patients.

    The two were listed separately, so one clinic may have another scope in each, or none in a run
    of release 0.1. `patient_ids` decides where nothing else does, and "auto" then raises.
    """
    reference, images = list(reference), list(images)
    known, current = _index_by_scope(reference), _index_by_scope(images)
    colliding = [(a, b) for a, b in product(known, current) if _share_ids(known[a], current[b])]
    certain = {
        (old, new)
        for old, new in colliding
        if new in ("", old)
        or any(contents & known[old].get(link, set()) for link, contents in current[new].items())
    }
    same = set(certain)
    for old, new in colliding:
        # Scopes that share ids within one listing were found there to be different clinics.
        is_other_clinic = any(
            (old == a and _share_ids(current[new], current[b]))
            or (new == b and _share_ids(known[old], known[a]))
            for a, b in certain
            if a or b
        )
        if (old, new) in certain or patient_ids == "per_source" or is_other_clinic:
            continue
        if patient_ids == "auto" and overlap_mostly(known[old].keys(), current[new].keys()):
            raise Refusal(
                "The data has patient or lesion numbers that the model's training data also has, "
                f"under another source name. {PATIENT_IDS_REMEDY}."
            )
        same.add((old, new))

    def find_aliases(link: str) -> list[str]:
        hashed, _, scope = link.partition("@")
        scopes = sorted(old for old, new in same if old != new == scope and hashed in known[old])
        return [f"{hashed}@{old}" if old else hashed for old in scopes]

    return [[each for link in links for each in (link, *find_aliases(link))] for _, links in images]


def _share_ids(first: Mapping[str, object], second: Mapping[str, object]) -> bool:
    return not first.keys().isdisjoint(second)


def _index_by_scope(images: list[LinkedImage]) -> dict[str, dict[str, set[str]]]:
    """For each scope, each id's images."""
    index: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for content, links in images:
        for link in links:
            if link.startswith(SCOPED_KINDS):
                hashed, _, scope = link.partition("@")
                index[scope][hashed].add(content)
    return index


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()
