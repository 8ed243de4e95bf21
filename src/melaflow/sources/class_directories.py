"""Labels given by directory names, such as melanoma/ beside nevus/."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import cache

from melaflow.sources.files import File
from melaflow.sources.labels import UNLABELLED, Vocabulary, merge_diagnoses, parse_binary_label

# The index of a source, and a path in it.
type Directory = tuple[int, tuple[str, ...]]


class ClassDirectories:
    """A class directory is one that is named after a diagnosis, or any sibling of such a one.

    So a misspelt `melanma/` beside `nevus/` is an unknown label, and its images are not ignored.
    """

    def __init__(self, images: Iterable[File], vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._leaves = {(file.source, file.parts[:-1]) for file in images}
        children: dict[Directory, set[str]] = defaultdict(set)
        for source, parts in self._leaves:
            # A source's own name labels only its direct children: a data set may be "melanoma".
            for depth in range(len(parts) > 1, len(parts)):
                children[source, parts[:depth]].add(parts[depth])
        self._class_counts = Counter[Directory]()
        self._binary_parents = set()
        for parent, names in children.items():
            if diagnoses := set(map(self._parse_name, names)) - {None, UNLABELLED}:
                self._class_counts[parent] = len(diagnoses)
            if set(map(parse_binary_label, names)) == {"mel", "other"}:
                self._binary_parents.add(parent)
        self._find_cached = cache(self._find_innermost)
        self._with_images = {self._find_cached(*leaf) for leaf in self._leaves} - {None}

    def _parse_name(self, name: str) -> str | None:
        return self._vocabulary.parse_diagnosis(name.removesuffix(".zip"))

    def _find_innermost(self, source: int, parts: tuple[str, ...]) -> Directory | None:
        for parents in (self._class_counts, self._binary_parents):
            for depth in reversed(range(len(parts) > 1, len(parts))):
                if (source, parts[:depth]) in parents:
                    return source, parts[: depth + 1]
        return None

    def find_directory(self, file: File) -> Directory | None:
        """Return the innermost class directory that contains `file`."""
        return self._find_cached(file.source, file.parts[:-1])

    def get_diagnosis(self, directory: Directory) -> str | None:
        """Return None if the label of `directory` is unknown or contradictory."""
        source, (*parents, name) = directory
        if (label := self.get_label(directory)) != name:
            return self._vocabulary.get_mapping(label)
        is_binary = (source, tuple(parents)) in self._binary_parents
        return self._vocabulary.parse_label(name.removesuffix(".zip"), is_binary)

    def get_label(self, directory: Directory) -> str:
        """Return its name, or its path from an outer class directory that contradicts it."""
        source, parts = directory
        inner = self._parse_name(parts[-1])
        for depth, outer in enumerate(map(self._parse_name, parts[:-1])):
            if outer is None or UNLABELLED in (outer, inner):
                continue
            # Otherwise the outer directory is a data set that is named after a diagnosis.
            has_images = (source, parts[: depth + 1]) in self._leaves
            is_class = has_images or self._class_counts[source, parts[:depth]] > 1
            # An unknown name might be the wildcard's `other`.
            if is_class and merge_diagnoses([outer, inner or "other"]) is None:
                return "/".join(parts[depth:])
        return parts[-1]

    def contains_file(self, file: File) -> bool:
        """Return whether `file` is inside a class directory, and not in a data set of that name."""
        return self.find_directory(file) in self._with_images

    def get_confirmed_class(self, file: File) -> str | None:
        """Return the diagnosis of `file`'s class directory, if a sibling has another diagnosis."""
        directory = self.find_directory(file)
        if directory and self._class_counts[directory[0], directory[1][:-1]] > 1:
            return self.get_diagnosis(directory)
        return None
