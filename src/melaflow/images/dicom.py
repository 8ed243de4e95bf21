"""Recognition of DICOM files, which are not decoded."""

DICOM_REMEDY = "melaflow doesn't read DICOM: use the data set's JPEG release, or export as JPEG"


def is_dicom(content: bytes) -> bool:
    return content[128:132] == b"DICM"
