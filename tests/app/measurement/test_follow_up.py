"""The columns of changes.csv, on spheres drawn into one phantom."""

import json
from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage

import zoo
from zoo.datasets.discovery import resolve_single_case
from zoo.measurement import longitudinal
from zoo.measurement.visit_registration import MIN_SIMILARITY, compute_local_similarity
from zoo.outputs.result import Result
from zoo.preprocessing.scan import read_scan
from zoo_core.images.placed import Placed
from zoo_core.scans.preparers import View
from zoo_core.testing.phantom import write_phantom

OEDEMA = [(0, 24)]


@pytest.fixture(scope="module")
def scan(tmp_path_factory):
    directory = tmp_path_factory.mktemp("follow_up") / "p"
    write_phantom(directory, shape=(64, 48, 40))
    scan = read_scan(resolve_single_case(directory), check_content=False)
    return replace(scan, content_checked=True)


@pytest.fixture
def measure_visits(scan, tmp_path, monkeypatch):
    """Return a function that saves and measures visits, which need no registration.

    Each visit has `wt` and `et` spheres as (offset, diameter[, probability]), and record fields.
    """
    monkeypatch.setattr(longitudinal, "register_visits", lambda *_: np.eye(4))
    x, y, z = (np.indices(scan.brain.shape).T - np.array(scan.brain.shape) // 2).T

    def draw_spheres(spheres):
        values = np.zeros(scan.brain.shape, np.float32)
        for offset, diameter, *probability in spheres:
            inside = (x - offset) ** 2 + y**2 + z**2 <= (diameter / 2) ** 2
            values[inside] = probability[0] if probability else 1
        return values

    def measure_visits(*visits):
        for number, visit in enumerate(visits, start=1):
            fields = dict(visit)
            wt, et = draw_spheres(fields.pop("wt", OEDEMA)), draw_spheres(fields.pop("et", []))
            case = replace(scan.case, id=f"v{number}", patient="ann", visit=str(number))
            probabilities = {"wt": wt, "tc": et, "et": et}
            result = Result(
                replace(scan, case=case), probabilities, identity={}, inputs={"t1": str(number)}
            )
            path = result.save(tmp_path).with_name(f"{case.id}.json")
            record = json.loads(path.read_text()) | {"truncated": False} | fields
            path.write_text(json.dumps(record))
        return zoo.measure(tmp_path)

    return measure_visits


def get_figures(row):
    names = (name for name in row if name.endswith(("_pct", "_ml", "_lesions")))
    return {name: row[name] for name in names if row[name] is not None}


def test_visits_are_compared_with_baseline_and_nadir(measure_visits):
    tables = measure_visits(*({"et": [(0, diameter)]} for diameter in (20, 12, 14, 16)))
    last = tables.changes[-1]
    assert (last["baseline"], last["et_nadir"], last["sum_of_products_nadir"]) == ("v1", "v2", "v2")
    for quantity, column in (("et", "et_ml"), ("sum_of_products", "sum_of_products_mm2")):
        baseline, nadir, previous, current = (row[column] for row in tables.rows)
        for name, reference in (
            ("_from_baseline", baseline),
            ("_from_nadir", nadir),
            ("", previous),
        ):
            expected = 100 * (current / reference - 1)
            assert last[f"{quantity}_change{name}_pct"] == pytest.approx(expected, abs=0.01)
    assert last["wt_change_from_baseline_pct"] == last["wt_change_from_nadir_pct"] == 0
    assert [(row["grown_lesions"], row["flags"]) for row in tables.changes] == [
        *((0, None), (1, None), (1, None))
    ]


def test_confounder_of_the_baseline_is_flagged(measure_visits):
    tables = measure_visits({"model": "other"}, {}, {})
    assert [row["flags"] for row in tables.changes] == [
        "model differs",
        "model differs (against v1)",
    ]


def test_second_nodule_in_one_oedema_is_new_and_enters_the_sum(measure_visits):
    oedema = [(-12, 26), (12, 26)]
    nodules = [(-13, 22)], [(-13, 22), (13, 12)], [(-13, 22), (13, 20)]
    tables = measure_visits(*({"wt": oedema, "et": spheres} for spheres in nodules))
    assert [(row["lesions"], row["measurable_lesions"]) for row in tables.rows] == [
        *((1, 1), (1, 2), (1, 2))
    ]
    assert [row["new_enhancing_lesions"] for row in tables.changes] == [1, 0]
    expected = 100 * ((22**2 + 20**2) / (22**2 + 12**2) - 1)
    assert tables.changes[1]["sum_of_products_change_pct"] == pytest.approx(expected, abs=4)
    assert tables.lesions[2]["diameters_mm"].count(" x ") == 2


def test_sum_has_no_change_when_enhancement_becomes_unmeasurable(measure_visits):
    shrunk, vanished = measure_visits({"et": [(0, 12)]}, {"et": [(0, 8)]}, {}).changes
    assert shrunk["sum_of_products_change_pct"] is None and shrunk["et_change_pct"] < -50
    assert vanished["sum_of_products_change_from_baseline_pct"] == -100


@pytest.mark.parametrize("diameter", [1, 3, 5])
def test_component_under_the_size_threshold_is_no_lesion(measure_visits, diameter):
    tables = measure_visits({}, {"wt": [*OEDEMA, (22, diameter)]})
    assert [row["lesions"] for row in tables.rows] == [1, 1] and len(tables.lesions) == 2
    assert tables.changes[0]["new_lesions"] == 0


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ([(0, 16, 0.7), (0, 8)], [(0, 14, 0.3)]),
        ([(0, 16, 0.6)], []),
        ([(0, 18, 0.4)], [(0, 16)]),
    ],
)
def test_change_within_the_models_uncertainty_is_not_claimed(measure_visits, before, after):
    (row,) = measure_visits({"wt": before}, {"wt": after}).changes
    assert (row["new_lesions"], row["gone_lesions"], row["uncertain_lesions"]) == (0, 0, 1)
    assert row["within_uncertainty"] == "wt"
    assert not [name for name in get_figures(row) if name.startswith("wt_")]


def test_no_lesion_is_gone_if_uncertainty_covers_the_whole_change(measure_visits):
    (row,) = measure_visits({"wt": [(-10, 16, 0.7), (12, 8)]}, {"wt": [(-10, 12, 0.3)]}).changes
    assert (row["gone_lesions"], row["uncertain_lesions"], row["wt_change_pct"]) == (0, 2, None)


def test_certain_disappearance_is_claimed(measure_visits):
    (row,) = measure_visits({}, {"wt": []}).changes
    assert (row["wt_change_pct"], row["gone_lesions"], row["within_uncertainty"]) == (-100, 1, None)


@pytest.mark.parametrize("truncated_index", [0, 1, 2])
def test_truncated_visit_is_marked_and_has_no_change_figures(measure_visits, truncated_index):
    visits = [{"wt": [(0, 12 if i == truncated_index else 24)]} for i in range(3)]
    visits[truncated_index]["truncated"] = True
    tables = measure_visits(*visits)
    assert [row["truncated"] for row in tables.rows] == [i == truncated_index for i in range(3)]
    (skipped,) = (row for row in tables.changes if row["note"])
    (compared,) = (row for row in tables.changes if not row["note"])
    assert "truncated" in skipped["note"] and not get_figures(skipped)
    assert compared["wt_change_pct"] == compared["wt_change_from_nadir_pct"] == 0
    assert compared["wt_change_from_baseline_pct"] == (None if truncated_index == 0 else 0)


@pytest.mark.parametrize(
    ("field", "values", "message"),
    [
        ("visit", ("20-11-15", "21-03-04"), "ISO dates"),
        ("visit", ("relapse", "radiotherapy"), "ISO dates"),
        ("patient_checksum", ("1", "2"), "differ in name, birth date or sex"),
    ],
)
def test_incomparable_visits_have_no_change_figures(measure_visits, field, values, message):
    tables = measure_visits({field: values[0]}, {field: values[1], "wt": [(0, 30)]})
    assert not get_figures(tables.changes[0]) and message in tables.changes[0]["note"]
    assert message in tables.notes[0] and not any(row["change"] for row in tables.lesions)


@pytest.mark.parametrize("displacement_mm", [(4, 0, 0), (0, 4, 3), (3, -3, 4)])
def test_similarity_tolerates_deformation_but_not_another_brain(displacement_mm):
    def make_view(values):
        return View(Placed(values, affine), Placed(np.ones_like(values), affine))

    affine, shape = np.diag([3.0, 3, 3, 1]), (32, 32, 32)
    first, other = ndimage.gaussian_filter(
        np.random.default_rng(0).random((2, *shape), np.float32), (0, 0.6, 0.6, 0.6)
    )
    indices = np.indices(shape)
    # The halves move in opposite directions, which no rigid transform can undo.
    field = np.tanh((indices[0] - 16) / 3) * np.reshape(displacement_mm, (3, 1, 1, 1)) / 3
    deformed = ndimage.map_coordinates(first, indices + field, order=1, mode="nearest")
    same, different = (
        compute_local_similarity(make_view(first), make_view(values), np.eye(4))
        for values in (deformed, other)
    )
    assert different < MIN_SIMILARITY < same
