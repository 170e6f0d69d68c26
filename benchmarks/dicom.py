"""How fast a flat DICOM export is indexed, and how well contrast enhancement is detected.

python benchmarks/dicom.py heap             # writes 20,000 files to a temporary directory
python benchmarks/dicom.py contrast DATA    # any cases with both T1 and T1ce
"""

import argparse
import sys
import time
import tracemalloc
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory

import nibabel as nib
import numpy as np
from pydicom import uid

from zoo.datasets.discovery import find_cases
from zoo_clinical.formats.dicom import contrast, discovery
from zoo_core.images.sources import open_volume

sys.path.append(str(Path(__file__).parents[1] / "plugins/clinical/tests/support"))
from synthetic_dicom import PROTOCOLS, make_slice_datasets

SLICES_PER_SERIES = 125
STUDY_COUNT = 40


def write_flat_export(directory: Path, studies: int) -> None:
    """Write `studies` studies of four series into one directory."""
    image = nib.Nifti1Image(np.ones((32, 32, SLICES_PER_SERIES), np.uint16), np.eye(4))
    stem = uid.generate_uid(entropy_srcs=["heap"])[:40]
    for name, protocol in PROTOCOLS.items():
        tags = protocol | {"PatientID": "P#####", "StudyInstanceUID": f"{stem}.9.77777"}
        tags |= {"SeriesInstanceUID": f"{stem}.{protocol['SeriesNumber']}.77777"}
        tags |= {"SeriesDescription": "AX T1 PRE"} if name == "t1" else {}
        for index, dataset in enumerate(make_slice_datasets(image, tags)):
            dataset.SOPInstanceUID = f"{dataset.SeriesInstanceUID}.{index + 1}"
            dataset.AcquisitionTime = f"10{protocol['SeriesNumber']:02}00.{index:06}"
            # A scanner's header has about 200 fields, and 100 kB of its own.
            private = dataset.private_block(0x0029, "A VENDOR", create=True)
            for number in range(170):
                private.add_new(number, "LO", "a value")
            private.add_new(200, "OB", bytes(100_000))
            dataset.save_as(buffer := BytesIO(), enforce_file_format=True)
            for study in range(studies):
                study_number = b"%05d" % (10_000 + study)
                data = (
                    buffer.getvalue()
                    .replace(b"#####", study_number)
                    .replace(b".77777", b"." + study_number)
                )
                (directory / f"{study:03}{name}{index}").write_bytes(data)


def time_indexing() -> None:
    """Print the CPU time and peak memory of finding the cases in a flat export."""
    with TemporaryDirectory() as temporary_directory:
        write_flat_export(Path(temporary_directory), STUDY_COUNT)
        start = time.process_time()
        cases = find_cases(temporary_directory)
        seconds = time.process_time() - start
        assert [len(case.sequences) for case in cases] == [4] * STUDY_COUNT
        print(
            f"{4 * SLICES_PER_SERIES * STUDY_COUNT:,} files, from the directory to its cases: "
            f"{seconds:.1f} s of CPU"
        )
        files = sorted(Path(temporary_directory).iterdir())
        for count in (1_000, 2_000):
            start = time.process_time()
            discovery.find(files[:count])
            seconds = time.process_time() - start
            tracemalloc.start()
            discovery.find(files[:count])
            peak = tracemalloc.get_traced_memory()[1] / 1e6
            tracemalloc.stop()
            print(f"{count:,} files: {seconds:.1f} s of CPU, {peak:.1f} MB at the peak")


def report_contrast_detection(data: list[Path]) -> None:
    """Print how often T1 and T1ce are told apart by their voxels."""
    levels = []
    for case in find_cases(data):
        if {"t1", "t1ce"} <= case.sequences.keys():
            for volume in (open_volume(case.sequences[name]) for name in ("t1", "t1ce")):
                spacing = nib.affines.voxel_sizes(volume.affine)
                step = contrast.get_slice_stride(spacing[2], volume.shape[2])
                sampled = volume.read_values()[:, :, ::step]
                levels.append(contrast.measure_enhancement(sampled, spacing * [1, 1, step]))
    before, after = np.reshape(levels, (-1, 2)).T
    print(len(before), "pairs")
    for name, (first, second) in {"in order": (before, after), "swapped": (after, before)}.items():
        is_detected = (second >= contrast.MIN_ENHANCEMENT_RATIO * first) & (
            second >= contrast.MIN_ENHANCEMENT
        )
        print(f"{name}: the second is taken as T1ce in {is_detected.sum()}")
    for name, single_levels in {"T1": before, "T1ce": after}.items():
        print(
            f"a {name} alone is taken as T1ce in "
            f"{np.sum(single_levels >= contrast.STANDALONE_ENHANCEMENT)}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["heap", "contrast"])
    parser.add_argument("data", nargs="*", type=Path)
    arguments = parser.parse_args()
    if arguments.what == "heap":
        time_indexing()
    else:
        report_contrast_detection(arguments.data)
