"""Studies are found from headers, and each series is selected or skipped with a reason."""

import csv
import shutil
from collections import Counter
from copy import deepcopy

import nibabel as nib
import numpy as np
import pytest
from pydicom import uid
from pydicom.fileset import FileSet
from synthetic_dicom import PROTOCOLS, make_slice_datasets, save_datasets

from zoo.datasets.discovery import find_cases, index_dataset
from zoo_clinical.formats.dicom import DicomReader, contrast, index
from zoo_core.cases.sequence_names import parse_sequence_name
from zoo_core.errors import CaseError

NO_CONTRAST_TAG = {"ContrastBolusAgent": None}
GRADIENT_ECHO = {"ScanningSequence": "GR", "RepetitionTime": 25, "EchoTime": 4.6, "FlipAngle": 30}


def subsample_slices(image, slice_count=10):
    stride = image.shape[2] // slice_count
    return image.slicer[:, :, : stride * slice_count : stride]


def get_series_numbers(case):
    return {name: source.number for name, source in case.sequences.items()}


def read_table(originals, name):
    with (originals.parent / name).open(newline="") as file:
        return list(csv.DictReader(file, delimiter="\t"))


@pytest.fixture
def add_series(images, tmp_path):
    """Return a function that writes a series with a sequence's voxels and header, and `tags`."""

    def write_series(name, image=None, **tags):
        image = subsample_slices(images[name]) if image is None else image
        return save_datasets(make_slice_datasets(image, PROTOCOLS[name] | tags), tmp_path)

    return write_series


def test_flat_directory_gives_one_case_per_mr_study(add_series, tmp_path, monkeypatch):
    monkeypatch.setattr(contrast, "decode_stack", None)
    add_series("t2")
    add_series("flair")
    add_series("t2", StudyDate="20220101")
    add_series("t2", PatientID="B/7", StudyTime="0900")
    add_series("t2", PatientID="B/7", StudyTime="153000.25")
    add_series("t2", StudyDate="20190101", Modality="CT")
    add_series("t2", SeriesNumber=90, SOPClassUID=uid.SecondaryCaptureImageStorage)
    add_series("t2", SeriesNumber=99, Modality="SR")
    (tmp_path / "README").write_text("Written by the archive")
    dataset = index_dataset(tmp_path)
    assert [(case.id, case.patient, case.visit) for case in dataset.cases] == [
        ("B-7_20210305_090000", "B/7", "2021-03-05T09:00:00"),
        ("B-7_20210305_153000", "B/7", "2021-03-05T15:30:00"),
        ("H4471_20210305", "H4471", "2021-03-05"),
        ("H4471_20220101", "H4471", "2022-01-01"),
    ]
    assert get_series_numbers(dataset.cases[2]) == {"t2": "3", "flair": "4"}
    assert dataset.list_skipped_files() == [
        ("H4471_20190101: series 3 AX T2", "not MR but CT"),
        ("H4471_20210305: series 90 AX T2", "a screenshot, or no image"),
        ("H4471_20210305: series 99 AX T2", "not MR but SR"),
    ]

    # Each source's CSV cell resolves to it again, without a second scan of the headers.
    monkeypatch.setattr(index, "HeaderScanner", None)
    reader = DicomReader()
    for source in (source for case in dataset.cases for source in case.sequences.values()):
        token, name = str(source).split("#")
        assert reader.resolve_part(tmp_path.parent / token, name) == source
    assert reader.resolve_part(tmp_path, "4") == dataset.cases[2].sequences["flair"]
    with pytest.raises(CaseError, match=r"5 series .* 3@"):
        reader.resolve_part(tmp_path, "3")
    with pytest.raises(CaseError, match="no series 8"):
        reader.resolve_part(tmp_path, "8")
    with pytest.raises(CaseError, match="unknown on this machine"):
        reader.resolve_part(tmp_path / "{0123456789ab}", "4")


def test_dicomdir_expands_to_its_files(images, tmp_path):
    file_set, tags = FileSet(), PROTOCOLS["t2"] | {"AccessionNumber": "1"}
    for dataset in make_slice_datasets(subsample_slices(images["t2"]), tags):
        file_set.add(dataset)
    file_set.write(tmp_path)
    for path in (tmp_path, tmp_path / "DICOMDIR"):
        dataset = index_dataset(path)
        assert [get_series_numbers(case) for case in dataset.cases] == [{"t2": "3"}]
        assert not dataset.list_skipped_files()


def test_duplicated_export_is_one_case(export):
    shutil.copytree(export / "SE3", export / "SE3 copy")
    assert [case.error for case in find_cases([export, export])] == [None]


@pytest.mark.parametrize(
    ("tags", "reason"),
    [
        ({"SeriesDescription": "3-Plane Localizer"}, "localiser"),
        ({"SeriesDescription": "isoReg - DWI"}, "diffusion"),
        ({"SeriesDescription": None, "DiffusionBValue": 1000.0}, "diffusion"),
        ({"SeriesDescription": None, "ScanningSequence": "EP"}, "echo-planar"),
        ({"SeriesDescription": "ep2d_perf"}, "perfusion"),
        ({"SeriesDescription": "T2"} | GRADIENT_ECHO | {"EchoTime": 20}, "T2*"),
        ({"SeriesDescription": "SWI_Images"}, "susceptibility"),
        ({"ImageType": "ORIGINAL\\PRIMARY\\P\\ND"}, "phase"),
        ({"SeriesDescription": "t1_mprage_post_SUB"}, "subtraction"),
        ({"SeriesDescription": "FLAIR_ROI"}, "mask"),
        ({"ImageType": "DERIVED\\PRIMARY\\T2 MAP"}, "map"),
        ({"ImageType": "DERIVED\\SECONDARY\\REFORMATTED"}, "reformat"),
        ({"SeriesDescription": "SAG T2 C-SPINE"}, "spine"),
        ({"BodyPartExamined": "LSPINE"}, "not of the head"),
        ({"InversionTime": 170}, "inversion recovery"),
        ({"EchoTime": 14}, "proton density"),
    ],
)
def test_other_series_are_skipped_with_reason(add_series, tmp_path, tags, reason):
    add_series("t2", **tags)
    dataset = index_dataset(tmp_path)
    assert reason in dataset.list_skipped_files()[0][1]
    assert reason in dataset.cases[0].error


T1_FLAIR = {"InversionTime": 860, "RepetitionTime": 2200}


@pytest.mark.parametrize(
    ("name", "tags"),
    [
        ("t1ce", {"SeriesDescription": "AX T1 POST GD FLAIR"} | T1_FLAIR | NO_CONTRAST_TAG),
        ("t1", {"SeriesDescription": "T1 pre gd", "ContrastBolusAgent": "Dotarem"}),
        ("t1", {"SeriesDescription": "T2"} | GRADIENT_ECHO),
        ("t1ce", {"SeriesDescription": None} | NO_CONTRAST_TAG),
        ("t2", {"SeriesDescription": "FLAIR"}),
        ("flair", {"SeriesDescription": "AX T2"}),
        ("flair", {"SeriesDescription": None, "InversionTime": None}),
        ("flair", {"RepetitionTime": None, "EchoTime": None}),
    ],
)
def test_timing_outranks_description(add_series, images, tmp_path, name, tags):
    add_series(name, images[name], **tags)
    assert list(find_cases(tmp_path)[0].sequences) == [name]


def test_ranking_is_coverage_then_original_then_resolution(add_series, images, tmp_path):
    add_series("t2", images["t2"].slicer[:, :, 10:20], SeriesNumber=1)
    add_series("t2", images["t2"], SeriesNumber=2, ImageType="DERIVED\\SECONDARY")
    add_series("t2", subsample_slices(images["t2"], 15), SeriesNumber=3)
    add_series("t2", SeriesNumber=4)
    (case,) = find_cases(tmp_path)
    assert get_series_numbers(case) == {"t2": "3"}
    assert case.sequences["t2"].entry()["why"].startswith("the best of series 1, 2, 3, 4 (whole")

    add_series("flair", SeriesNumber=9)
    manifest = tmp_path / "cases.csv"
    manifest.write_text("id,t2,flair\nP1,.#4,.#9\n")
    assert get_series_numbers(find_cases(manifest)[0]) == {"t2": "4", "flair": "9"}


@pytest.mark.parametrize(
    ("parts", "is_one_series"),
    [
        ([r"ORIGINAL\PRIMARY\DIXON\WATER", r"ORIGINAL\PRIMARY\DIXON\FAT"], False),
        ([rf"DERIVED\PRIMARY\{part}\{part}\DERIVED" for part in ("W", "IP", "OP", "F")], True),
        (
            [r"DERIVED\PRIMARY\WATER", r"ORIGINAL\PRIMARY\IN_PHASE", r"ORIGINAL\PRIMARY\OPP_PHASE"],
            False,
        ),
        ([r"DERIVED\PRIMARY\M\UNI", r"ORIGINAL\PRIMARY\M\ND"], False),
        ([2.0, 4.0, 6.0], True),
    ],
    ids=["dixon", "philips-dixon", "dixon-phases", "mp2rage", "multi-echo"],
)
def test_first_part_is_selected_from_multi_part_acquisition(
    add_series, tmp_path, parts, is_one_series
):
    for offset, part in enumerate(parts):
        tags = GRADIENT_ECHO | {"ImageType" if isinstance(part, str) else "EchoTime": part}
        add_series("t1ce", **tags, SeriesNumber=5 if is_one_series else 5 + offset)
    (case,) = find_cases(tmp_path)
    assert list(case.sequences) == ["t1ce"] and not case.warnings
    header = case.sequences["t1ce"].stack.header
    assert parts[0] in (header.te, "\\".join(filter(None, header.image_type)))


@pytest.mark.parametrize(
    ("localiser_tags", "count"),
    [
        ({"ImageOrientationPatient": [0, 1, 0, 0, 0, -1]}, 1),
        ({"ImageOrientationPatient": [1, 0, 0, 0, 0, -1], "ImagePositionPatient": [0, 9, 9]}, 3),
        ({"PixelSpacing": [2, 2]}, 1),
    ],
)
def test_embedded_localiser_is_skipped(images, tmp_path, localiser_tags, count):
    datasets = make_slice_datasets(subsample_slices(images["flair"]), PROTOCOLS["flair"])
    save_datasets(datasets, tmp_path)
    expected_digest = find_cases(tmp_path)[0].sequences["flair"].digest()
    for number in range(count):
        localiser = deepcopy(datasets[0])
        localiser.update(localiser_tags | {"InstanceNumber": 90 + number})
        localiser.SOPInstanceUID = f"1.2.{number}"
        save_datasets([localiser], tmp_path)
    dataset = index_dataset(tmp_path)
    flair = dataset.cases[0].sequences["flair"]
    assert (flair.number, flair.digest(), flair.open().shape[2]) == ("4", expected_digest, 10)
    assert [reason for _, reason in dataset.list_skipped_files()] == ["a localiser"]


@pytest.mark.parametrize(
    "descriptions",
    [
        ("t1_tra vor KM", "t1_tra KM"),
        ("T1 SEM CONTRASTE", "T1 COM CONTRASTE"),
        ("T1 C-", "T1 C+"),
        ("T1 POST BIOPSY", "T1 +C PRESURGICAL"),
        ("T1 kontrastsiz Gd yok", "T1 Gd"),  # a negation that the vocabulary lacks
        ("T1 POST", "T1 PRE"),  # mislabelled
    ],
)
def test_voxels_outrank_contrast_words(add_series, images, tmp_path, descriptions):
    for name, description in zip(("t1", "t1ce"), descriptions, strict=True):
        add_series(name, images[name], SeriesDescription=description, **NO_CONTRAST_TAG)
    assert get_series_numbers(find_cases(tmp_path)[0]) == {"t1": "2", "t1ce": "5"}


@pytest.mark.parametrize(
    ("voxels", "times", "expected"),
    [
        (("t1", "t1ce"), ("1010", "1030"), {"t1": "1", "t1ce": "2"}),
        (("t1ce", "t1"), ("1030", "1010"), {"t1": "2", "t1ce": "1"}),
        (("t1", "t1ce"), (None, None), {"t1": "1", "t1ce": "2"}),
        (("t1ce", "t1"), ("1010", "1030"), {}),
        (("t1", "t1"), ("1010", "1030"), {}),
    ],
)
def test_two_t1_series_with_one_description(add_series, images, tmp_path, voxels, times, expected):
    for number, (name, time) in enumerate(zip(voxels, times, strict=True), 1):
        add_series("t1", images[name], SeriesNumber=number, AcquisitionTime=time)
    (case,) = find_cases(tmp_path)
    assert get_series_numbers(case) == expected
    assert expected or "time order and voxels disagree" in case.error


@pytest.mark.parametrize("pre_contrast_count", [1, 2, 3])
def test_untagged_t1_series_in_different_planes(add_series, images, tmp_path, pre_contrast_count):
    rng = np.random.default_rng(0)
    for position in range(4):
        source = images["t1" if position < pre_contrast_count else "t1ce"]
        voxels = source.get_fdata() * rng.normal(1 + position / 2, 0.02, source.shape)
        motion = nib.affines.from_matvec(np.eye(3), rng.uniform(-2, 2, 3))
        image, tags = nib.Nifti1Image(voxels, motion @ source.affine), {}
        if position % 2 == 0:
            image, tags = image.as_reoriented([[0, 1], [2, 1], [1, 1]]), GRADIENT_ECHO
        add_series("t1", image, SeriesNumber=position + 1, **tags)
    numbers = get_series_numbers(find_cases(tmp_path)[0])
    assert numbers == {"t1": str(pre_contrast_count), "t1ce": "4"}


@pytest.mark.parametrize(
    ("study", "expected"),
    [
        ("a", {"t1": "10008", "t1ce": "11", "t2": "37910", "flair": "35637"}),
        ("b", {"t1": "501", "t1ce": "1101", "t2": "801", "flair": "1301"}),
        ("c", {"t1": "4", "t1ce": "16", "flair": "3"}),
        ("d", {"t1": "601", "t2": "301", "flair": "401"}),
    ],
)
def test_headers_of_real_studies(originals, images, tmp_path, study, expected):
    rows = [row for row in read_table(originals, "series.tsv") if row.pop("study") == study]
    true_names = {row["SeriesNumber"]: row["is"] for row in rows}
    for row in rows:
        name, file_count, minute = row.pop("is"), int(row.pop("files")), row.pop("minute")
        # Series that must be skipped get finer slices, so that they would win the ranking.
        slice_count = min(file_count, 15 if name == "-" else 10) if file_count <= 100 else 30
        image = subsample_slices(images.get(name, images["t1ce"]), slice_count)
        tags = {key: value or None for key, value in row.items()}
        tags["AcquisitionTime"] = f"10{int(minute):02}00" if minute else None
        save_datasets(make_slice_datasets(image, tags), tmp_path)
    dataset = index_dataset(tmp_path)
    assert [get_series_numbers(case) for case in dataset.cases] == [expected]
    assert all(true_names[number] == name for name, number in expected.items())
    for label, reason in dataset.list_skipped_files():
        name = true_names[label.split()[2]]
        assert reason.startswith(f"a {name}, but") if name != "-" else "is better" not in reason


def test_real_descriptions(originals):
    study_counts = Counter()
    for row in read_table(originals, "series_names.tsv"):
        name = parse_sequence_name(row["description"])
        answers = {name.excluded or name.sequence or name.weighting}
        if answers == {"t1"} and name.contrast is None:
            answers.add("t1ce")
        outcome = "undecided" if answers == {None} else row["used_as"] in answers
        study_counts[outcome] += int(row["studies"])
    assert study_counts[False] <= 19 and study_counts[True] >= 700
