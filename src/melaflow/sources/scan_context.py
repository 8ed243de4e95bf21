"""The state that the stages of one scan of the sources share."""

from dataclasses import dataclass

from melaflow.settings import DataSettings
from melaflow.sources.class_directories import ClassDirectories
from melaflow.sources.files import File, FileReader
from melaflow.sources.findings import Findings
from melaflow.sources.image_index import ImageIndex
from melaflow.sources.labels import Vocabulary


@dataclass(frozen=True)
class ScanContext:
    settings: DataSettings
    reader: FileReader
    vocabulary: Vocabulary
    findings: Findings
    directories: ClassDirectories
    image_index: ImageIndex

    def is_mask_source(self, file: File) -> bool:
        """Return whether `file` comes from the setting `masks`, and not from `data`."""
        return file.source >= len(self.settings.data)
