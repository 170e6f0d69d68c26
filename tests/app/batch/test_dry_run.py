"""`zoo.check`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import nibabel as nib
import pytest

from zoo.batch.dry_run import check
from zoo.datasets.discovery import find_cases
from zoo_core.errors import ZooError


def test_check_reports_rows_failures_and_skipped_files(phantom, tmp_path):
    (phantom / f"{phantom.name}_dwi.nii").touch()
    scan = nib.load(phantom / f"{phantom.name}_t1.nii.gz")
    brain = nib.Nifti1Image((scan.get_fdata() > 0).astype("uint8"), scan.affine)
    brain.to_filename(phantom / f"{phantom.name}_brainmask.nii")
    (phantom.parent / "p2").mkdir()
    (phantom.parent / "p2/scan.nii").touch()
    result = check(phantom.parent, csv=tmp_path / "cases.csv")
    row = result.rows[0]
    assert (row["case"], row["patient"], row["refused"]) == (phantom.name, phantom.name, None)
    assert row["t2"] == str(phantom / f"{phantom.name}_t2.nii.gz")
    assert [failure["case"] for failure in result.failures] == ["p2"]
    reasons = {Path(entry["image"]).name: entry["reason"] for entry in result.passed_over}
    assert list(reasons) == [f"{phantom.name}_brainmask.nii", f"{phantom.name}_dwi.nii", "scan.nii"]
    assert "stripped already" in reasons[f"{phantom.name}_brainmask.nii"]
    assert "diffusion" in reasons[f"{phantom.name}_dwi.nii"]
    assert f"scan.nii: {reasons['scan.nii']}" in str(result) and "1 of 2 usable" in str(result)
    assert json.loads(json.dumps(result.to_dict()))["cases"]["p2"]["refused"]
    assert find_cases(tmp_path / "cases.csv")[0] == result.findings[0].case
    with pytest.raises(ZooError, match="one of the inputs"):
        check(tmp_path / "cases.csv", csv=tmp_path / "cases.csv")


def test_check_accepts_installed_models_sequences_without_importing_torch(phantom):
    (phantom / f"{phantom.name}_t1.nii.gz").unlink()
    code = (
        f"import sys, zoo; assert not zoo.check({str(phantom)!r}).failures;"
        "assert not {'torch', 'zoo_clinical.formats.dicom'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_names_survive_an_ascii_locale(phantom, tmp_path):
    for path in phantom.glob("*.nii.gz"):
        path.rename(tmp_path / path.name.replace(phantom.name, "Zoë1"))
    (tmp_path / "in.csv").write_text(
        "t1ce,t2,flair\nZoë1_t1ce.nii.gz,Zoë1_t2.nii.gz,Zoë1_flair.nii.gz", encoding="utf-8"
    )
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, "-m", "zoo_core", "check", "in.csv", "--csv", "out.csv"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | locale, check=True)
    assert find_cases(tmp_path / "out.csv")[0].id == "Zoë1"
