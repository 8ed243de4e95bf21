"""The class names that a Hugging Face data set's README.md declares for integer labels."""

import yaml

from melaflow.errors import UnreadableFile
from melaflow.sources.files import File, FileReader
from melaflow.sources.tables import Table


def apply_class_names(tables: list[Table], files: list[File], reader: FileReader) -> None:
    """Replace class indices by their names, in the tables at or below each card's directory."""
    for card in (file for file in files if file.parts[-1] == "README.md"):
        directory = card.location.removesuffix("README.md")
        for column, names in _read_class_names(card, reader).items():
            for table in (t for t in tables if t.file.location.startswith(directory)):
                if (index := table.columns.find_index(column)) is not None:
                    for _, cells in table.rows:
                        cells[index] = names.get(cells[index], cells[index])


def _read_class_names(card: File, reader: FileReader) -> dict[str, dict[str, str]]:
    """For each class_label feature in the YAML front matter, its names by index."""
    try:
        info = next(yaml.load_all(reader.read(card.location), yaml.BaseLoader))["dataset_info"]
        declared = {
            feature["name"]: feature["dtype"]["class_label"]["names"]
            for config in (info if isinstance(info, list) else [info])
            for feature in config["features"]
            if isinstance(feature.get("dtype"), dict) and "class_label" in feature["dtype"]
        }
    except (UnreadableFile, yaml.YAMLError, StopIteration, KeyError, TypeError, AttributeError):
        return {}  # An ordinary README.
    return {
        column: names if isinstance(names, dict) else {str(i): n for i, n in enumerate(names)}
        for column, names in declared.items()
    }
