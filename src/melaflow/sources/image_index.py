"""The distinct images among files, and lookup of the image that a table cell or a mask denotes."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import product

from melaflow.errors import UnreadableFile
from melaflow.parallel import map_ordered
from melaflow.sources import filenames
from melaflow.sources.file_types import DECODABLE_SUFFIXES, get_image_key, has_image_suffix
from melaflow.sources.filenames import Parts, get_directories, normalize_stem
from melaflow.sources.files import File, FileReader
from melaflow.sources.rows import Row


@dataclass(slots=True, eq=False)
class SourceImage:
    """One image, and the files that hold it. The first of them is the one that is read.

    `archive_id` is its id in the ISIC Archive, which means the same image in every release.
    `original_name` is shared by an image and its augmented copies, and is otherwise blank.
    """

    files: list[File]
    content: str
    archive_id: str
    rows: list[Row] = field(default_factory=list)
    corrections: list[Row] = field(default_factory=list)
    masks: list[File] = field(default_factory=list)
    original_name: str = ""

    @property
    def file(self) -> File:
        return self.files[0]

    @property
    def has_patient(self) -> bool:
        return any(row.patient for row in self.rows)

    @property
    def has_ids(self) -> bool:
        return any(row.patient or row.lesion for row in self.rows)


def compute_content_keys(files: Sequence[File], reader: FileReader) -> dict[File, str]:
    """Return keys that are equal only for equal bytes. Only possible collisions are hashed."""
    by_size = defaultdict(list)
    for file in files:
        by_size[file.size].append(file)
    keys, collisions = {}, []
    for size, same_size in by_size.items():
        # A zip's checksums and a bucket's can't be compared with each other.
        comparable = len({file.checksum.partition(":")[0] for file in same_size}) == 1
        by_checksum = defaultdict(list)
        for file in same_size:
            keys[file] = f"{size}/{file.checksum or file.location}"
            by_checksum[file.checksum if comparable else ""].append(file)
        for group in by_checksum.values():
            if len(group) > 1 and not (comparable and len({f.parts[-1] for f in group}) == 1):
                collisions += group

    def hash_file(file: File) -> str:
        try:
            return hashlib.sha256(reader.read(file.location) or file.name.encode()).hexdigest()
        except UnreadableFile:
            return file.location

    return keys | dict(zip(collisions, map_ordered(hash_file, collisions), strict=True))


class ImageIndex:
    """The distinct images among the files of `contents`, indexed by normalized stem."""

    def __init__(self, contents: dict[File, str], get_class: Callable[[File], str | None]) -> None:
        distinct: dict[tuple[str, str], SourceImage] = {}
        self._by_key: dict[str, list[SourceImage]] = defaultdict(list)
        keys = {file: normalize_stem(file.stem) for file in contents}
        classes = defaultdict(set)
        for file, key in keys.items():
            if diagnosis := get_class(file):
                classes[key].add(diagnosis)
        for file, content in contents.items():
            isic_id = filenames.find_isic_id(key := keys[file])
            # Files named by one ISIC id are one image, unless their class directories differ.
            is_global = isic_id and isic_id == key and len(classes.get(key, ())) < 2
            identity = (key, "" if is_global else content)
            if not (image := distinct.get(identity)):
                distinct[identity] = SourceImage([file], content, isic_id)
                self._by_key[key].append(distinct[identity])
            elif file.size > image.file.size:  # Of two releases, the larger has more detail.
                image.files.insert(0, file)
                image.content = content
            else:
                image.files.append(file)
        self.images = list(distinct.values())
        self._path_indexes: dict[str, dict[tuple[Parts, Parts], dict[SourceImage, None]]] = {}
        self._copies: dict[str, list[SourceImage]] = defaultdict(list)
        self._link_copies(get_class)

    def _link_copies(self, get_class: Callable[[File], str | None]) -> None:
        for key, images in self._by_key.items():
            isic_id = images[0].archive_id
            if name := filenames.find_original_key(key) or (isic_id if isic_id != key else ""):
                self._copies[name] += images
        for name, copies in self._copies.items():
            classes = {i: get_class(i.file) for i in [*copies, *self._by_key.get(name, [])]}
            # melanoma/1.jpg and nevus/1.jpg are different originals.
            is_ambiguous = len(set(classes.values()) - {None}) > 1
            for image, diagnosis in classes.items():
                image.original_name = f"{diagnosis}/{name}" if diagnosis and is_ambiguous else name

    def find_by_reference(self, reference: str, table: File) -> list[SourceImage]:
        """Return the images that a cell's id, file name, path or URL denotes.

        Several images are either copies of one original, or an ambiguity.
        """
        for path in filenames.iterate_path_candidates(reference):
            *parents, name = path.split("/")
            stem = name.rpartition(".")[0] if has_image_suffix(name) else name
            images = self._find_nearest(stem, parents, table)
            images = images or self._find_nearest(name, parents, table)
            if len(images) > 1:
                exact = [i for i in images if any(name in (f.parts[-1], f.stem) for f in i.files)]
                return exact or images
            if images := images or self._copies.get(normalize_stem(stem), []):
                return images
        return []

    def find_by_mask(self, mask: File) -> list[SourceImage]:
        return self._find_nearest(get_image_key(mask), mask.parts[:-1], mask)

    def _find_nearest(self, stem: str, parents: Sequence[str], origin: File) -> list[SourceImage]:
        """Select among equal stems by path: its suffix against `parents`, its prefix `origin`."""
        images = self._by_key.get(key := normalize_stem(stem), [])
        if len(images) < 2:
            return images
        if key not in self._path_indexes:
            self._path_indexes[key] = _index_paths(images)
        index, names = self._path_indexes[key], tuple(map(filenames.normalize_filename, parents))
        suffixes = [names[start:] for start in range(len(names) + 1)]
        prefixes = filenames.list_prefixes(get_directories(origin))
        # A directory in a cell takes precedence, whereas a mask's own (masks/) is uninformative.
        if origin.suffix in DECODABLE_SUFFIXES:
            return next(list(index[pair]) for pair in product(prefixes, suffixes) if pair in index)
        return next(list(index[p, s]) for s, p in product(suffixes, prefixes) if (p, s) in index)


def _index_paths(images: list[SourceImage]) -> dict[tuple[Parts, Parts], dict[SourceImage, None]]:
    """Index `images` by each (prefix, suffix) of their directories. Thousands may be 1.jpg."""
    index: dict[tuple[Parts, Parts], dict[SourceImage, None]] = defaultdict(dict)
    for image in images:
        for path in map(get_directories, image.files):
            suffixes = [path[start:] for start in range(max(0, len(path) - 3), len(path) + 1)]
            for pair in product(filenames.list_prefixes(path), suffixes):
                index[pair][image] = None
    return index
