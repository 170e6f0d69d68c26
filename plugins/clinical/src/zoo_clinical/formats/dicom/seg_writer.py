"""Write a mask as a DICOM Segmentation of one of its series, with the patient's identity."""

from importlib.metadata import version
from pathlib import Path
from urllib.parse import quote

import highdicom as hd
from pydicom.sr.coding import Code

from zoo_clinical.formats.dicom.seg_reader import CASE_COMMENT_PREFIX
from zoo_clinical.formats.dicom.source_images import MANUFACTURER, RESEARCH_NOTICE, MaskOnSeries
from zoo_clinical.formats.segments import ABNORMAL_STRUCTURE_CODE, BRAIN_CODE
from zoo_core.results.saved import SavedResult

_ALGORITHM_FAMILY = Code("123110", "DCM", "Artificial Intelligence")


def write_seg(saved: SavedResult, path: Path) -> None:
    """Write the mask of `saved` to `path`. Raise a CaseError if its source is not valid DICOM."""
    mask = MaskOnSeries.from_result(saved)
    with mask.convert_write_errors("DICOM-SEG"):
        seg = _build_seg(mask)
        seg.ImageComments = CASE_COMMENT_PREFIX + quote(saved.id)
        _make_reproducible(seg, mask.make_uid("dimensions"))
        seg.save_as(path)


def _build_seg(mask: MaskOnSeries) -> hd.seg.Segmentation:
    frames, grid = mask.stack.layout
    source_headers = mask.read_source_headers()
    slice_spacing = round(grid.spacing[0], 6)
    seg = hd.seg.Segmentation(
        source_images=source_headers,
        pixel_array=mask.segment_map,
        segmentation_type="BINARY",
        segment_descriptions=_describe_segments(mask),
        series_instance_uid=mask.make_uid("series"),
        series_number=mask.get_series_number(90_000),
        sop_instance_uid=mask.make_uid("instance"),
        instance_number=1,
        manufacturer=MANUFACTURER,
        manufacturer_model_name=MANUFACTURER,
        software_versions=version("glioma-zoo"),
        device_serial_number="none",
        content_label="GLIOMA",
        content_description=RESEARCH_NOTICE,
        content_qualification="RESEARCH",
        series_description=mask.series_description,
        # Explicit, because source headers misstate the slice spacing and order frames arbitrarily.
        pixel_measures=hd.PixelMeasuresSequence(
            mask.stack.header.pixel_spacing, slice_spacing, slice_spacing
        ),
        plane_positions=[hd.PlanePositionSequence("PATIENT", frame.position) for frame in frames],
        # With all frames present, an editor opens the mask on the scan's whole grid.
        omit_empty_frames=False,
        # highdicom rejects valid character sets such as "\ISO 2022 IR 87", so it is copied below.
        specific_character_set=None,
    )
    if character_set := source_headers[0].get("SpecificCharacterSet"):
        seg.SpecificCharacterSet = character_set
    return seg


def _describe_segments(mask: MaskOnSeries) -> list[hd.seg.SegmentDescription]:
    return [
        hd.seg.SegmentDescription(
            segment_number=number,
            segment_label=segment_type.name,
            segmented_property_category=Code(*ABNORMAL_STRUCTURE_CODE),
            segmented_property_type=Code(*segment_type.code),
            algorithm_type=mask.algorithm_type,
            algorithm_identification=hd.AlgorithmIdentificationSequence(
                mask.model_name, _ALGORITHM_FAMILY, version("glioma-zoo")
            ),
            anatomic_regions=[Code(*BRAIN_CODE)],
            display_color=hd.color.CIELabColor.from_rgb(*segment_type.rgb),
        )
        for number, segment_type in enumerate(mask.segment_types, 1)
    ]


def _make_reproducible(seg: hd.seg.Segmentation, dimension_uid: str) -> None:
    """Replace timestamps and random UIDs, so that one mask always gives the same bytes."""
    seg.add_new("ContentDate", "DA", seg.StudyDate or "19000101")
    seg.add_new("ContentTime", "TM", seg.StudyTime or "000000")
    del seg.InstanceCreationDate, seg.InstanceCreationTime
    for item in seg.get("ContributingEquipmentSequence", ()):
        item.pop("ContributionDateTime", None)
    for item in (*seg.DimensionOrganizationSequence, *seg.DimensionIndexSequence):
        item.DimensionOrganizationUID = dimension_uid
