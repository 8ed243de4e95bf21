"""Selection of the dermoscopic images in a source that also has other kinds of photograph."""

import re
from collections import Counter
from collections.abc import Iterable

from melaflow.sources.findings import Findings
from melaflow.sources.rows import Row

_DERMOSCOPY = re.compile(
    r"derm(at)?os[ck]op|polari[sz]ed|contact|immersion|^(derm|dermo|dsc|elm)$", re.IGNORECASE
)
_NEGATION = re.compile(r"\b(no|non|not)[ _-]?derm", re.IGNORECASE)
_OTHER_MODALITY = re.compile(
    r"clinical|close.?up|overview|macro|tbp|rcm|total body|confocal|histo|photo|phone", re.I
)
_UNKNOWN_MODALITY = (
    "These image types are not known, so their images may or may not be dermoscopy. Write each "
    "as dermoscopic or clinical"
)


def _is_dermoscopy(value: str) -> bool:
    return bool(_DERMOSCOPY.search(value)) and not _NEGATION.search(value)


def is_modality(value: str) -> bool:
    return bool(_DERMOSCOPY.search(value) or _OTHER_MODALITY.search(value))


def find_excluded_rows(rows: Iterable[Row], findings: Findings) -> set[Row]:
    """Return the rows of other modalities in each source that has dermoscopy."""
    typed = [row for row in rows if row.modality]
    counts = Counter((row.table.file.source, row.modality) for row in typed)
    dermoscopic = {value for _, value in counts if _is_dermoscopy(value)}
    sources = {source for source, value in counts if value in dermoscopic}
    known = {value for _, value in counts if is_modality(value)}
    others = {value for source, value in counts if source not in sources} & known
    mixed = {value for source, value in counts if source in sources}
    unknown = {value for value in mixed - known if not _NEGATION.search(value)}
    if unknown:
        findings.problems[_UNKNOWN_MODALITY] += map(repr, sorted(unknown))
    findings.add_note("A source has no dermoscopy, and is read as it is", sorted(others))
    return {r for r in typed if r.table.file.source in sources and r.modality not in dermoscopic}
