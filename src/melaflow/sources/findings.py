"""The errors, exclusions and notes of a data set, collected so that all are reported together."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from melaflow.errors import Refusal

MAX_LOST_FRACTION = 0.01
NO_IMAGE = "label without an image"
UNREADABLE = "unreadable image"
NO_LABEL = "blank or skipped label"
NO_ROW = "image without a label"
NOT_DERMOSCOPY = "not dermoscopy"
NOT_AN_IMAGE = "file in a class folder that is not an image"
UNUSED_MASK = "mask without an image"


def format_truncated_list(items: Iterable[str], limit: int = 5) -> str:
    texts = list(items)
    remainder = f" and {len(texts) - limit:,} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]).replace("\n", "\\n") + remainder


@dataclass
class Findings:
    """`left_out` names images by reason. `problems` holds examples under each message."""

    left_out: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    problems: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    notes: list[str] = field(default_factory=list)

    def add_note(self, message: str, examples: Sequence[str], limit: int = 5) -> None:
        """Add `message` followed by `examples`, unless there are none."""
        if examples:
            self.notes.append(f"{message}: {format_truncated_list(examples, limit)}.")

    def check_losses(self, kept_count: int) -> None:
        """A few labelled images may be missing or unreadable. More indicate a corrupt download."""
        lost = [*self.left_out[NO_IMAGE], *self.left_out[UNREADABLE]]
        if len(lost) > MAX_LOST_FRACTION * (total := kept_count + len(lost)):
            message = (
                f"{len(lost):,} of {total:,} labelled images are missing or unreadable, which is "
                f"above {MAX_LOST_FRACTION:.0%}. Restore the files, or remove their labels"
            )
            self.problems[message] += lost

    def raise_problems(self) -> None:
        lines = [
            f"{message}: {format_truncated_list(examples, 8)}." if examples else message
            for message, examples in self.problems.items()
        ]
        if lines:
            raise Refusal("\n".join(lines))
