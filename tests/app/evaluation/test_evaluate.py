"""`zoo evaluate` on directories of masks from zoo and from other tools."""

import csv
import json
import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import nibabel as nib
import numpy as np
import pytest
from typer.testing import CliRunner

import zoo
from zoo.cli import app
from zoo.datasets.discovery import resolve_single_case
from zoo.datasets.mask_discovery import find_masks
from zoo.outputs.result import Result
from zoo.outputs.store import CaseFailure, OutputStore
from zoo.preprocessing.reference_masks import compute_fingerprint, read_reference
from zoo.preprocessing.scan import read_scan
from zoo_core.testing.phantom import SMALL_SHAPE, write_phantom

format_case_id = "BraTS2021_0000{}".format
CASE_1, CASE_2, CASE_2023 = format_case_id(1), format_case_id(2), "BraTS-GLI-00001-000"


def make_tumour(oedema=2, core=1, et=4, shift=0):
    labels = np.zeros((30, 26, 22), np.uint8)
    labels[4:20, 4:18, 4:16] = oedema
    labels[6:16, 6:14, 6:14] = core
    labels[6:11, 6:14, 6:14] = et
    return np.roll(labels, shift, 0)


def write_mask(path, labels, affine=None, **sidecar):
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(nib.Nifti1Image(labels, np.eye(4) if affine is None else affine), f"{path}.nii.gz")
    if sidecar:
        path.with_name(f"{path.name}.json").write_text(json.dumps(sidecar))


def get_dice_scores(scores, case):
    return [row["dice"] for row in scores.cases[case].values()]


@pytest.fixture
def predictions(tmp_path):
    return tmp_path / "predictions"


@pytest.fixture
def references(tmp_path):
    for n in (1, 2):
        write_mask(
            tmp_path / "references" / format_case_id(n) / f"{format_case_id(n)}_seg", make_tumour()
        )
    return tmp_path / "references"


def test_command_prints_only_json_and_writes_csv(predictions, references, tmp_path):
    write_mask(predictions / CASE_1, make_tumour())
    write_mask(predictions / CASE_2, make_tumour(shift=2))
    arguments = [
        "evaluate",
        str(predictions),
        str(references),
        "--json",
        "--csv",
        str(tmp_path / "s.csv"),
    ]
    scores = json.loads(CliRunner().invoke(app, arguments).stdout)
    assert scores["protocol"] == "brats2023"
    assert scores["cases"][CASE_2]["et"]["dice"] == pytest.approx(0.6)
    assert scores["summary"]["tc"]["lesion_dice"]["mean"] == pytest.approx(0.9)
    assert scores["summary"]["wt"]["hd95"]["mean"] == 1
    rows = list(csv.DictReader((tmp_path / "s.csv").read_text().splitlines()))
    assert (len(rows), rows[-1]["dice"], rows[-1]["protocol"]) == (6, "0.6", "brats2023")
    assert "wt,dice,0.9375," in (tmp_path / "s-summary.csv").read_text()


def test_missing_prediction_is_listed_and_gets_worst_scores(predictions, references):
    write_mask(references / CASE_2 / f"{CASE_2}_seg", make_tumour(et=1))
    write_mask(predictions / CASE_1, make_tumour())
    write_mask(predictions / format_case_id(3), make_tumour())
    scores = zoo.evaluate(predictions, references)
    assert (scores.missing, scores.unmatched) == ([CASE_2], [format_case_id(3)])
    assert scores["summary"]["et"]["dice"]["mean"] == 0.5  # Though that reference has no ET.
    assert scores.summary["wt"]["hd95"]["mean"] == 187
    assert scores.penalised == {"wt": 1, "tc": 1, "et": 1}
    assert f"{CASE_2} (missing)" in str(scores) and format_case_id(3) in str(scores)


def test_ambiguous_prediction_labels_require_a_convention(predictions, tmp_path):
    write_mask(tmp_path / "references" / CASE_2023 / f"{CASE_2023}-seg", make_tumour(et=3))
    write_mask(predictions / CASE_2023, make_tumour(oedema=1, core=2, et=3))
    with pytest.raises(zoo.ZooError, match=f"{CASE_2023}.*--prediction-labels"):
        zoo.evaluate(predictions, tmp_path / "references")
    scores = zoo.evaluate(predictions, tmp_path / "references", prediction_labels="msd")
    assert get_dice_scores(scores, CASE_2023) == [1, 1, 1]
    assert "predictions: msd" in str(scores) and "references: brats2023" in str(scores)


def test_record_sets_convention_and_unreported_et_is_not_scored(predictions, references):
    write_mask(predictions / CASE_1, make_tumour(oedema=1, core=2, et=3), label_convention="msd")
    volumes = {"wt": 2.7, "tc": 0.6, "et": None}
    write_mask(
        predictions / CASE_2, make_tumour(et=1), label_convention="brats2021", volumes_ml=volumes
    )
    scores = zoo.evaluate(predictions, references)
    assert (get_dice_scores(scores, CASE_1), get_dice_scores(scores, CASE_2)) == ([1, 1, 1], [1, 1])
    assert "ET is not scored in 1 of 2" in str(scores)


def test_binary_masks_score_whole_tumour_only(predictions, references):
    write_mask(predictions / CASE_1, make_tumour(1, 1, 1))
    scores = zoo.evaluate(predictions, references)
    assert list(scores.summary) == ["wt"] and get_dice_scores(scores, CASE_1) == [1]


def test_another_axis_order_and_float_labels_do_not_change_scores(predictions, references):
    affine = np.diag([0.9, 1.2, 3, 1])
    write_mask(references / CASE_1 / f"{CASE_1}_seg", make_tumour(), affine)
    write_mask(predictions / CASE_1, make_tumour(shift=2), affine)
    expected = zoo.evaluate(predictions, references).cases[CASE_1]
    assert expected["wt"]["hd95"] == pytest.approx(1.8)
    reoriented = nib.load(predictions / f"{CASE_1}.nii.gz").as_reoriented(
        [[2, -1], [0, 1], [1, -1]]
    )
    write_mask(predictions / CASE_1, reoriented.get_fdata() * 0.9882, reoriented.affine)
    assert zoo.evaluate(predictions, references).cases[CASE_1] == expected


@pytest.mark.parametrize(
    ("labels", "affine", "message"),
    [
        (make_tumour(), np.diag([1, 1, 2, 1]), "another grid"),
        (make_tumour(), nib.affines.from_matvec(np.eye(3), [1, 0, 0]), "another grid"),
        (make_tumour() * 0.7, None, "interpolated"),
        (make_tumour(core=7), None, r"label 7 \(320 voxels\)"),
    ],
)
def test_invalid_prediction_raises_for_the_whole_cohort(
    predictions, references, labels, affine, message
):
    write_mask(predictions / CASE_1, make_tumour())
    write_mask(predictions / CASE_2, labels, affine)
    with pytest.raises(zoo.ZooError, match=f"^{CASE_2}: .*{CASE_2}.nii.gz.*{message}"):
        zoo.evaluate(predictions, references, prediction_labels="brats2021")


def test_invalid_arguments_raise(predictions, references):
    write_mask(predictions / "someone", make_tumour())
    with pytest.raises(zoo.ZooError, match=f"someone.*{CASE_1}"):
        zoo.evaluate(predictions, references)
    with pytest.raises(zoo.ZooError, match="Did you mean 'brats2023'"):
        zoo.evaluate(predictions, references, "brats2023x")
    with pytest.raises(zoo.ZooError, match="2 label conventions for 1"):
        zoo.evaluate(predictions, references, prediction_labels=["msd", "msd"])


def test_two_files_are_a_pair_regardless_of_names(predictions, references):
    write_mask(predictions / "mine", make_tumour(shift=2))
    scores = zoo.evaluate(
        predictions / "mine.nii.gz", references / CASE_1 / f"{CASE_1}_seg.nii.gz", "brats2020"
    )
    assert get_dice_scores(scores, CASE_1) == [0.875, 0.8, 0.6]
    assert "brats2020, HD95 in voxels" in str(scores) and "lesion_dice" not in scores.summary["wt"]


def test_scoring_references_against_themselves_warns(references):
    assert "the same file" in str(
        zoo.evaluate(references, references, prediction_labels="brats2021")
    )


def test_directories_are_compared_pairwise(references, tmp_path):
    for n in range(1, 7):
        write_mask(references / format_case_id(n) / f"{format_case_id(n)}_seg", make_tumour())
        write_mask(tmp_path / "good" / format_case_id(n), make_tumour())
        write_mask(tmp_path / "bad" / format_case_id(n), make_tumour(1, 2, 3, shift=n))
    directories = [tmp_path / "good", tmp_path / "bad"]
    comparison = zoo.evaluate(directories, references, prediction_labels=["brats2021", "msd"])
    row = comparison.comparisons[0]
    assert (row["region"], row["metric"], row["n"]) == ("wt", "dice", 6)
    assert (row["difference"], row["p"]) == pytest.approx((3.5 / 16, 2 / 2**6))
    assert 0 < row["ci_low"] < row["difference"] < row["ci_high"] and row["p_holm"] > row["p"]
    assert f"{directories[0]} minus {directories[1]}" in str(comparison)
    assert comparison.to_csv(tmp_path / "s.csv")[-1].name == "s-comparisons.csv"
    json.dumps(comparison.to_dict(), allow_nan=False)


def test_csv_escapes_formula_in_case_id(predictions, tmp_path):
    write_mask(predictions / "=SUM(1,2)", make_tumour())
    zoo.evaluate(
        predictions, predictions, prediction_labels="brats2021", reference_labels="brats2021"
    ).to_csv(tmp_path / "s.csv")
    assert (tmp_path / "s.csv").read_text().splitlines()[1].startswith('"\'=SUM(1,2)",wt,1.0')


def test_scoring_and_results_need_neither_torch_nor_matplotlib():
    modules = "zoo.evaluation.scoring, zoo.outputs.result, zoo.reporting.page"
    code = f"import sys, {modules}; sys.exit(bool({{'torch', 'matplotlib'}} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_nnunet_predictions_use_regions_class_order(predictions, tmp_path):
    write_mask(tmp_path / "references" / f"{CASE_2023}-seg", make_tumour(et=3))
    write_mask(predictions / CASE_2023, make_tumour(oedema=1, core=2, et=3))
    labels = {"background": 0, "whole_tumor": [1, 2, 3], "tumor_core": [1, 3], "enhancing": 3}
    text = json.dumps({"labels": labels, "regions_class_order": [1, 2, 3]})
    (predictions / "dataset.json").write_text(text)
    assert get_dice_scores(zoo.evaluate(predictions, tmp_path / "references"), CASE_2023) == [
        1,
        1,
        1,
    ]
    with pytest.raises(zoo.ZooError, match=r"says brats2023, but dataset\.json.*Drop the option"):
        zoo.evaluate(predictions, tmp_path / "references", prediction_labels="brats2023")


def test_ignore_label_is_excluded_from_scores(predictions, tmp_path):
    reference = make_tumour(1, 2, 3)
    reference[:8] = 4
    write_mask(tmp_path / "labelsTr/p1", reference)
    labels = {"background": 0, "edema": 1, "necrosis": 2, "enhancing": 3, "ignore": 4}
    (tmp_path / "dataset.json").write_text(json.dumps({"labels": labels}))
    write_mask(predictions / "p1", make_tumour())
    scores = zoo.evaluate(predictions, tmp_path / "labelsTr", prediction_labels="brats2021")
    assert get_dice_scores(scores, "p1") == [1, 1, 1]


def test_hd_glio_has_no_core(predictions, references):
    write_mask(predictions / CASE_1, make_tumour(oedema=1, core=1, et=2))
    scores = zoo.evaluate(predictions, references, prediction_labels="hd-glio")
    assert {r: row["dice"] for r, row in scores.cases[CASE_1].items()} == {"wt": 1, "et": 1}


@pytest.mark.parametrize("cropped", ["reference", "prediction"])
def test_cropped_mask_scores_equal_uncropped(predictions, references, cropped):
    paths = {"reference": references / CASE_1 / f"{CASE_1}_seg", "prediction": predictions / CASE_1}
    for side, path in paths.items():
        labels = make_tumour()
        labels[25:, 22:, 18:] = 0 if side == cropped else 2  # outside the cropped box
        write_mask(path, labels)
    expected = zoo.evaluate(predictions, references).cases[CASE_1]
    write_mask(
        paths[cropped], make_tumour()[4:20, 3:, :17], nib.affines.from_matvec(np.eye(3), [4, 3, 0])
    )
    assert (
        zoo.evaluate(predictions, references).cases[CASE_1] == expected
        and expected["wt"]["dice"] < 1
    )


@pytest.mark.parametrize("source", ["record", "installed model"])
def test_a_models_own_training_cases_are_marked(
    predictions, references, tmp_path, monkeypatch, source
):
    write_mask(references / CASE_2 / f"{CASE_2}_seg", make_tumour(core=2))
    for n in (1, 2):
        details = {"trained_on_it": True} if (n, source) == (1, "record") else {}
        write_mask(
            predictions / format_case_id(n),
            make_tumour(),
            label_convention="brats2021",
            model="m",
            details=details,
        )
    if source == "installed model":
        config = SimpleNamespace(trained_on=[compute_fingerprint(find_masks(references)[0].case)])
        monkeypatch.setattr("zoo.evaluation.scoring.read_installed_configs", {"m": [config]}.get)
    scores = zoo.evaluate(predictions, references)
    assert scores["trained_on"] == [CASE_1]
    assert f"{CASE_1} (trained on)" in str(scores) and "Summary, with 1 of" in str(scores)
    files = scores.to_csv(tmp_path / "s.csv")
    cases, summary = (list(csv.DictReader(file.read_text().splitlines())) for file in files)
    assert [row["trained_on"] for row in cases] == ["True"] * 3 + ["False"] * 3
    assert {row["trained_on"] for row in summary} == {"1"}


def test_a_reference_on_another_sequences_grid_follows_the_recorded_transform(
    predictions, references, tmp_path
):
    # The FLAIR has half the voxel size, and the head had moved by 5 mm when it was taken.
    flair_affine = nib.affines.from_matvec(np.diag([0.5, 1, 1]), [4.75, 0, 0])
    reference = references / CASE_1 / f"{CASE_1}_seg"
    write_mask(tmp_path / "t1ce", make_tumour())
    for path in (tmp_path / "flair", reference):
        write_mask(path, make_tumour().repeat(2, 0), flair_affine)
    record = {
        "label_convention": "brats2021",
        "sequences": {name: str(tmp_path / f"{name}.nii.gz") for name in ("t1ce", "flair")},
        "grid": "t1ce",
    }

    def evaluate_with_shift(shift):
        moved = nib.affines.from_matvec(np.eye(3), [shift, 0, 0]).tolist()
        write_mask(
            predictions / CASE_1,
            make_tumour(),
            **record,
            transforms={"flair": moved} if shift else {},
        )
        return zoo.evaluate(predictions, references)

    scores = evaluate_with_shift(5)
    assert get_dice_scores(scores, CASE_1) == [1, 1, 1]
    assert scores["resampled"] == [CASE_1] and "nearest neighbour" in str(scores)
    for shift, message in ((0, "another grid"), (17, "50% of the tumour")):
        with pytest.raises(zoo.ZooError, match=message):
            evaluate_with_shift(shift)
    write_mask(reference, make_tumour().repeat(2, 0), np.diag([0.5, 1, 1, 1]))
    with pytest.raises(zoo.ZooError, match="another grid"):
        evaluate_with_shift(5)


def test_result_is_scored_like_its_mask_file(tmp_path):
    write_phantom(tmp_path / "p1", shape=SMALL_SHAPE)
    case = resolve_single_case(tmp_path / "p1")
    scan = read_scan(case, check_content=False)
    probabilities = {
        region: np.roll(mask, 1, 0).astype(np.float32)
        for region, mask in read_reference(case, scan).items()
    }
    result = Result(scan, probabilities, identity={"model": "oracle"})
    score_mask = partial(zoo.evaluate, references=case.reference, reference_labels="brats2021")
    actual = score_mask(result)
    expected = score_mask(result.save(tmp_path / "out")).cases
    assert actual.name == "p1" and 0.5 < expected["p1"]["wt"]["dice"] < 1
    assert actual.cases == score_mask(zoo.open_result(tmp_path / "out", "p1")).cases == expected


@pytest.mark.parametrize("value", [make_tumour(), nib.Nifti1Image(make_tumour(), np.eye(4)), None])
def test_argument_that_is_not_a_path_raises(references, value):
    with pytest.raises(zoo.ZooError, match=f"predictions must be .* {type(value).__name__}"):
        zoo.evaluate(value, references)
    with pytest.raises(zoo.ZooError, match="references must be the path"):
        zoo.evaluate(references, value)


@pytest.mark.parametrize(
    ("case_id", "labels"),
    [
        ("a", make_tumour(et=3)),
        ("z", make_tumour(core=7)),
        (format_case_id(0), make_tumour(core=7)),
    ],
)
def test_ambiguous_reference_of_failed_case_does_not_block_other_scores(
    predictions, references, case_id, labels
):
    write_mask(references / case_id / f"{case_id}_seg", labels)
    for index in (1, 2):
        write_mask(predictions / format_case_id(index), make_tumour(), label_convention="brats2021")
    OutputStore(predictions).set_failure(case_id, CaseFailure(case_id, "Missing flair."))
    scores = zoo.evaluate(predictions, references)
    assert get_dice_scores(scores, CASE_1) == [1, 1, 1]
    assert get_dice_scores(scores, case_id) == [0, 0, 0] and scores.missing == [case_id]
    assert scores.summary["et"]["dice"]["mean"] == pytest.approx(2 / 3)
    assert scores.summary["et"]["reference_ml"]["n"] == 2
    assert f"labels of {case_id} are ambiguous" in str(scores)


@pytest.mark.parametrize("protocol", ["brats2023", "brats2024"])
@pytest.mark.parametrize(
    ("convention", "labels", "expected"),
    [
        ("et=1", make_tumour(0, 0, 1), {"et": 1}),
        ("tc=1", make_tumour(0, 1, 1), {"tc": 1}),
        ("tc=1+2,et=2", make_tumour(0, 1, 2), {"tc": 1, "et": 1}),
    ],
)
def test_regions_that_the_reference_does_not_label_are_not_scored(
    predictions, references, protocol, convention, labels, expected
):
    for case_id in (CASE_1, CASE_2):
        write_mask(references / case_id / f"{case_id}_seg", labels)
    write_mask(predictions / CASE_1, make_tumour(), label_convention="brats2021")
    scores = zoo.evaluate(predictions, references, protocol, reference_labels=convention)
    actual = {region: row["dice"] for region, row in scores.cases[CASE_1].items()}
    assert {region: actual[region] for region in actual.keys() - {"netc"}} == expected
    assert scores.cases[CASE_2].keys() == actual.keys() and "WT is not scored in 2" in str(scores)
    write_mask(predictions / CASE_1, make_tumour(1, 1, 1), label_convention="binary")
    with pytest.raises(zoo.ZooError, match="no region can be scored"):
        zoo.evaluate(predictions, references, protocol, reference_labels=convention)
