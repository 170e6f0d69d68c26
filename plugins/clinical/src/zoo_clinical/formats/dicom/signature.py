"""Detect DICOM files without the cost of importing pydicom."""

from pathlib import Path

SIGNATURE_LENGTH = 132
# Old archives omit the preamble, and start at an early element of group 2 or 8.
_FIRST_TAGS = tuple(bytes([group, 0, element, 0]) for group in (2, 8) for element in (0, 1, 5, 8))


def has_dicom_signature(first_bytes: bytes) -> bool:
    """Return True if a file that starts with `first_bytes` is DICOM, with or without a preamble."""
    return first_bytes[128:132] == b"DICM" or first_bytes.startswith(_FIRST_TAGS)


def may_be_dicom(path: Path) -> bool:
    """Return True if `path` is a readable regular file with a DICOM signature."""
    try:
        if not path.is_file():  # Opening a named pipe would block.
            return False
        with path.open("rb") as file:
            return has_dicom_signature(file.read(SIGNATURE_LENGTH))
    except OSError:
        return False
