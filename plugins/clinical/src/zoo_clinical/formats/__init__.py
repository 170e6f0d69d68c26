"""Readers and writers for DICOM, NRRD, MetaImage, Analyze and MGH."""

from zoo_core.hookspecs import ReaderSpec, WriterSpec, hookimpl


@hookimpl
def zoo_readers() -> list[ReaderSpec]:
    """Return the readers of this plugin."""
    return [
        ReaderSpec("nrrd", f"{__name__}.nrrd:NrrdReader", "NRRD and .seg.nrrd", (".nrrd", ".nhdr")),
        ReaderSpec("metaimage", f"{__name__}.itk:MetaImageReader", "MetaImage", (".mha", ".mhd")),
        ReaderSpec(
            "analyze",
            f"{__name__}.analyze:AnalyzeReader",
            "Analyze and two-file NIfTI",
            (".hdr", ".hdr.gz"),
        ),
        ReaderSpec("mgz", f"{__name__}.mgz:MghReader", "FreeSurfer's MGH", (".mgz", ".mgh")),
        # DICOM files may have any name, so these two readers declare no extensions.
        ReaderSpec("dicom", f"{__name__}.dicom:DicomReader", "DICOM MR studies"),
        ReaderSpec("dicom-seg", f"{__name__}.dicom:DicomSegReader", "DICOM Segmentation"),
    ]


@hookimpl
def zoo_writers() -> list[WriterSpec]:
    """Return the writers of this plugin."""
    return [
        WriterSpec("nrrd", f"{__name__}.nrrd:write_nrrd", "For 3D Slicer", "nrrd/{case}.seg.nrrd"),
        WriterSpec(
            "dicom-seg", f"{__name__}.dicom.seg_writer:write_seg", "For a PACS", "dicom/{case}.dcm"
        ),
        WriterSpec(
            "rtstruct",
            f"{__name__}.dicom.rtstruct_writer:write_rtstruct",
            "For a treatment planning system",
            "rtstruct/{case}.dcm",
        ),
    ]
