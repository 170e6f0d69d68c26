"""An output directory with unversioned records, laid out as release 0.1.0 wrote it."""

import hashlib
import json
import zlib

import nibabel as nib
import numpy as np
import pytest

import zoo
from zoo_core.names import SEQUENCES

IDENTITY = {"model": "diffbts-brats21", "weights": "ab" * 32, "options": {"steps": 1}, "seed": 0}


@pytest.fixture
def old_directory(cohort, tmp_path):
    out, scans = tmp_path / "old", {name: cohort / f"p0/p0_{name}.nii.gz" for name in SEQUENCES}
    for directory in ("probabilities", "uncertainty", "pictures"):
        (out / directory).mkdir(parents=True)
    mask = nib.load(cohort / "p0/p0_seg.nii.gz")
    labels = np.asarray(mask.dataobj)
    mask.header["descrip"] = f"glioma-zoo {zlib.crc32(labels.ravel(order='F').data):08x}".encode()
    nib.save(mask, out / "p0.nii.gz")
    regions = {"wt": labels > 0, "tc": np.isin(labels, (1, 4)), "et": labels == 4}
    maps = {f"probabilities/p0_{region}": voxels for region, voxels in regions.items()} | {
        "uncertainty/p0": labels < 0
    }
    for name, values in maps.items():
        nib.save(nib.Nifti1Image(values.astype("f4"), mask.affine), out / f"{name}.nii.gz")
    (out / "pictures/p0.png").write_bytes(b"a picture")

    inputs = {
        name: f"{hashlib.sha256(file.read_bytes()).hexdigest()}[0]" for name, file in scans.items()
    }
    hashed_content = {"identity": IDENTITY, "inputs": inputs, "convention": "brats2021"}
    resume_key = hashlib.sha256(json.dumps(hashed_content, sort_keys=True).encode()).hexdigest()[
        :32
    ]
    volumes = {region: int(voxels.sum()) / 1000 for region, voxels in regions.items()}
    record = {
        "case": "p0",
        **IDENTITY,
        "sequences": {name: str(file) for name, file in scans.items()},
        "brain_mask": None,
        "reference": str(cohort / "p0/p0_seg.nii.gz"),
        "label_convention": "brats2021",
        "volumes_ml": volumes,
        "lesions": [{"volumes_ml": volumes, "centre_mm": [1.0, 2.0, 3.0]}],
        "review_score": 0.125,
        "warnings": ["An early warning."],
        "details": {},
        "resume_key": resume_key,
        "content_checked": True,
    }
    (out / "p0.json").write_text(json.dumps(record))
    (out / "failures.json").write_text('[{"case": "p9", "error": "Missing t2."}]')
    (out / "volumes.csv").write_text("case,wt_ml,tc_ml,et_ml,review_score,model\n")
    return out


def test_version_1_result_opens_with_all_parts(old_directory, cohort):
    result = zoo.open_result(old_directory, "p0")
    assert not result.edited and result.volumes_ml["wt"] == result.masks["wt"].sum() / 1000
    assert (result.review_score, result.warnings) == (0.125, ["An early warning."])
    assert list(result.probabilities) == ["wt", "tc", "et"] and result.uncertainty.shape
    assert zoo.evaluate(old_directory, cohort / "p0").cases["p0"]["tc"]["dice"] == 1
    rows = {row.id: row for row in zoo.report(old_directory).rows}
    assert rows["p0"].volume_key and rows["p9"].run_error == "Missing t2."
    assert [(row["case"], row["status"]) for row in zoo.measure(old_directory).rows] == [
        ("p0", "done"),
        ("p9", "failed"),
    ]


def test_rerun_archives_a_version_1_result(old_directory, cohort, stub_model):
    expected_contents = {path.read_bytes() for path in old_directory.glob("*/*")}
    assert "1 segmented" in str(
        zoo.segment(cohort / "p0", old_directory, model=stub_model.StubModel())
    )
    assert zoo.open_result(old_directory, "p0").record.record_version == 2
    assert expected_contents <= {path.read_bytes() for path in old_directory.glob("earlier/*/*/*")}


def test_version_1_result_survives_other_scans_and_keeps_edits(old_directory, cohort, stub_model):
    manifest = cohort / "list.csv"
    manifest.write_text(
        "id,t1,t1ce,t2,flair\np0," + ",".join(f"p1/p1_{name}.nii.gz" for name in SEQUENCES)
    )
    run = zoo.segment(manifest, old_directory, model=stub_model.StubModel())
    assert "other scans" in run.failures[0]["error"]
    mask = nib.load(old_directory / "p0.nii.gz")
    moved = nib.Nifti1Image(np.asarray(mask.dataobj), mask.affine + np.eye(4, k=3), mask.header)
    nib.save(moved, old_directory / "p0.nii.gz")
    run = zoo.segment(cohort / "p0", old_directory, model=stub_model.StubModel())
    assert run.rows[0]["status"] == "edited"
