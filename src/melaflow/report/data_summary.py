"""Formatting of a `DataSummary`, as `melaflow inspect` prints it."""

from melaflow.dataset.summary import DataSummary
from melaflow.report.escaping import escape_line
from melaflow.sources.findings import format_truncated_list
from melaflow.sources.labels import DIAGNOSIS_NAMES


def format_data_summary(summary: DataSummary, ignored_columns: dict[str, list[str]]) -> str:
    layout = []
    for table in summary.tables:
        columns: dict[str, list[str]] = {}
        for name, role in table.columns.items():
            columns.setdefault(role, []).append(name)
        layout.append(f"{table.name}, {table.rows:,} rows")
        layout += [f"  {role}: {', '.join(names)}" for role, names in columns.items()]
        if ignored := ignored_columns[table.name]:
            layout.append(f"  not read: {format_truncated_list(ignored, 12)}")
    if summary.labelled_by_folder:
        layout.append(f"{summary.labelled_by_folder:,} images in directories named by class")
    synthetic = " (synthetic)" if summary.synthetic else ""
    keys = " and ".join(summary.grouped_by) or "content alone: no patient or lesion ids"
    groups = f"{summary.groups:,}, of which {summary.melanoma_groups:,} with a melanoma, by {keys}"
    unlabelled = f", and {n:,} without a label" if (n := summary.mask_source_images) else ""
    duplicates = {
        "further copies of an image, counted once": summary.duplicates.copies,
        "identical to an image with another id, in its group": summary.duplicates.identical,
        "groups joined by a near-duplicate": summary.duplicates.near,
    }
    excluded = {f"{e.reason}: {format_truncated_list(e.images)}": e.count for e in summary.left_out}
    sections = {
        "Images": [f"{summary.images:,}, of which {summary.melanomas:,} melanomas{synthetic}"],
        "Groups": [groups],
        "Masks": [f"{summary.masks:,}{unlabelled}"],
        "Layout": layout,
        "Classes": _format_counts({DIAGNOSIS_NAMES[d]: n for d, n in summary.diagnoses.items()}),
        "Sources": _format_counts(summary.sources),
        "Duplicates": _format_counts(duplicates) or ["none"],
        "Left out": _format_counts(excluded) or ["nothing"],
        "Notes": summary.notes,
    }
    return "\n".join(
        f"{'' if index else title:<12}{escape_line(line)}"
        for title, lines in sections.items()
        for index, line in enumerate(lines)
    )


def _format_counts(counts: dict[str, int]) -> list[str]:
    return [f"{count:>6,}  {name}" for name, count in counts.items() if count]
