"""Read selected data elements of a DICOM file as text, with pydicom's element generator.

`dcmread` is three times slower on a large export, mostly because it builds an object per value.
"""

import mmap
import warnings
import zlib
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from io import BytesIO
from typing import Any, NamedTuple

from pydicom import uid
from pydicom.charset import convert_encodings
from pydicom.datadict import dictionary_VR, tag_for_keyword
from pydicom.dataelem import RawDataElement
from pydicom.filereader import data_element_generator
from pydicom.multival import MultiValue
from pydicom.values import convert_value

ElementValues = dict[str, str]  # by keyword. Multiple values are joined by backslashes.

_TRANSFER_SYNTAX, _CHARACTER_SET, _PIXEL_DATA = 0x00020010, 0x00080005, 0x7FE00010
_SHARED_GROUPS, _PER_FRAME_GROUPS = 0x52009229, 0x52009230
_ASCII_VRS = {"CS", "DA", "DS", "DT", "IS", "TM", "UI"}
_MAX_VALUE_BYTES = 4096  # Longer values, such as the pixel data, are skipped.


class FileElements(NamedTuple):
    """The selected elements of one file."""

    values: ElementValues
    per_frame_values: list[ElementValues]  # empty unless the file is enhanced multi-frame
    pixel_offset: int | None  # in bytes. None if the pixel data is absent or truncated.
    is_plain: bool  # True if the file has a preamble and is not deflated


@contextmanager
def suppress_warnings() -> Iterator[None]:
    """Ignore all warnings, because pydicom's quote element values such as the patient's name."""
    with warnings.catch_warnings(action="ignore"):
        yield


class ElementReader:
    """A reader of the elements named by `keywords`, which caches decoded text across files."""

    def __init__(self, keywords: Collection[str]) -> None:
        tags = {tag_for_keyword(keyword) or 0: keyword for keyword in keywords}
        self._keywords_and_vrs = {tag: (name, dictionary_VR(tag)) for tag, name in tags.items()}
        self._tags: list[Any] = [*tags, _SHARED_GROUPS, _PER_FRAME_GROUPS, _PIXEL_DATA]
        self._text_cache: dict[tuple[Any, ...], str] = {}

    def read(self, file: mmap.mmap) -> FileElements:
        """Return the selected elements of `file`, as far as a truncated file has them."""
        stream: Any = file
        has_preamble = file[128:132] == b"DICM"
        file.seek(132 if has_preamble else 0)
        file_meta = data_element_generator(stream, False, True, lambda tag, *_: tag >> 16 != 2)
        elements: dict[int, Any] = {int(element.tag): element for element in file_meta}
        syntax = _decode_ascii(elements.get(_TRANSFER_SYNTAX))
        is_deflated = syntax == uid.DeflatedExplicitVRLittleEndian
        if is_deflated:
            stream = BytesIO(zlib.decompress(file.read(), -zlib.MAX_WBITS))

        with suppress(EOFError, ValueError, OSError):
            for element in data_element_generator(
                stream,
                is_implicit_VR=syntax == uid.ImplicitVRLittleEndian,
                is_little_endian=syntax != uid.ExplicitVRBigEndian,
                defer_size=_MAX_VALUE_BYTES,
                specific_tags=self._tags,
            ):
                if isinstance(element, RawDataElement) and _is_truncated(element):
                    break
                elements[int(element.tag)] = element
                if _PIXEL_DATA in elements:
                    break

        charset = _decode_ascii(elements.get(_CHARACTER_SET))
        values = self._decode_elements(elements.values(), charset)
        per_frame_values, pixel_offset = [], None
        if _PIXEL_DATA in elements:
            pixel_offset = 0 if is_deflated else elements[_PIXEL_DATA].value_tell
        if pixel_offset is not None and values.get("Modality") == "MR":
            for item in _read_sequence_items(elements.get(_SHARED_GROUPS), stream):
                values |= self._decode_functional_groups(item, charset)
            for item in _read_sequence_items(elements.get(_PER_FRAME_GROUPS), stream):
                per_frame_values.append(self._decode_functional_groups(item, charset))
        is_plain = has_preamble and not is_deflated
        return FileElements(values, per_frame_values, pixel_offset, is_plain)

    def _decode_functional_groups(self, item: Any, charset: str) -> ElementValues:
        values: ElementValues = {}
        for group in (item[tag] for tag in list(item.keys()) if not tag.is_private):
            if group.VR == "SQ" and group.value:
                values |= self._decode_elements(group.value[0].values(), charset)
        return values

    def _decode_elements(self, elements: Iterable[Any], charset: str) -> ElementValues:
        values = {}
        for element in elements:
            if element.value and (selected := self._keywords_and_vrs.get(int(element.tag))):
                keyword, vr = selected
                if vr in _ASCII_VRS:
                    values[keyword] = _decode_ascii(element)
                else:
                    values[keyword] = self._decode_text(element, vr, charset)
        return values

    def _decode_text(self, element: RawDataElement, vr: str, charset: str) -> str:
        key = vr, element.value, element.is_little_endian, charset
        if key not in self._text_cache:
            value = convert_value(vr, element, convert_encodings(charset.split("\\")))
            items = value if isinstance(value, MultiValue | list) else [value]
            self._text_cache[key] = "\\".join(str(item).strip() for item in items)
        return self._text_cache[key]


def _is_truncated(element: RawDataElement) -> bool:
    return 0 < len(element.value or b"") < element.length < _MAX_VALUE_BYTES


def _read_sequence_items(sequence: Any, stream: Any) -> Any:
    """Return the items of an optional sequence element, whose value may have been skipped."""
    if not isinstance(sequence, RawDataElement):
        return sequence.value if sequence else ()
    stream.seek(sequence.value_tell)
    return convert_value("SQ", sequence._replace(value=stream.read(sequence.length)))


def _decode_ascii(element: Any) -> str:
    return element.value.decode("latin-1").strip("\0 ") if element and element.value else ""
