"""The number of a class's groups in each split, and the checks that there are enough."""

from collections.abc import Sequence
from itertools import accumulate, count, pairwise

from melaflow.dataset.summary import DataSummary
from melaflow.errors import Refusal
from melaflow.settings import SplitSettings
from melaflow.sources.connected_components import find_components
from melaflow.sources.layouts import LAYOUTS
from melaflow.sources.listing import Listing, ListingSummary

ROLES = ("train", "validation", "test")
MIN_HOLDOUT_GROUPS = 4
# For each class. Train needs two groups beside its holdout.
MIN_GROUPS = (MIN_HOLDOUT_GROUPS + 2, 2, 2)


def compute_quotas(group_count: int, fractions: Sequence[float]) -> list[int]:
    """Divide `group_count` in proportion to `fractions`."""
    cuts = [int(group_count * part / sum(fractions) + 0.5) for part in accumulate(fractions)]
    return [end - start for start, end in pairwise([0, *cuts])]


def check_group_counts(melanomas: int, others: int, settings: SplitSettings) -> None:
    def is_enough(group_count: int) -> bool:
        quotas = compute_quotas(group_count, settings.split_fractions)
        return all(quota >= minimum for quota, minimum in zip(quotas, MIN_GROUPS, strict=True))

    if is_enough(melanomas) and is_enough(others):
        return
    bound = max(n / part for n, part in zip(MIN_GROUPS, settings.split_fractions, strict=True))
    needed = next(filter(is_enough, count(max(int(bound) - 1, min(melanomas, others) + 1))))
    unit = "images" if settings.split_by == "image" else "groups (patients or lesions)"
    raise Refusal(
        f"The data has {melanomas:,} melanoma and {others:,} other {unit}, and needs at least "
        f"{needed:,} of each: {MIN_GROUPS[0]} for train, {MIN_GROUPS[1]} for validation and "
        f"{MIN_GROUPS[2]} for test. Add labelled images."
    )


def check_grouped(summary: ListingSummary | DataSummary, settings: SplitSettings | None) -> None:
    """`settings` is None for a pipeline that can't split by image."""
    count = summary.ham10000_without_lesion
    if count and (settings is None or settings.split_by == "group"):
        alternative = ", or accept the leak with -p split_by=image" if settings else ""
        layouts = [layout for layout in LAYOUTS.values() if layout.id_range]
        raise Refusal(
            f"{count:,} {' or '.join(layout.alias for layout in layouts)} images have no lesion "
            "id. Many show the same lesion, so the test metrics would be inflated. Put "
            f"{' or '.join(layout.lesion_tables for layout in layouts)} beside them{alternative}."
        )


def check_splittable(listing: Listing, settings: SplitSettings) -> None:
    """Refuse now what split would refuse. Groups can only merge once the images are decoded."""
    check_grouped(listing.summary, settings)
    links = [record.links if settings.split_by == "group" else [] for record in listing.records]
    groups = find_components(links)
    melanoma = {g for g, r in zip(groups, listing.records, strict=True) if r.diagnosis == "mel"}
    check_group_counts(len(melanoma), len(set(groups)) - len(melanoma), settings)
