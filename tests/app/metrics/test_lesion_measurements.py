"""RANO diameters, laterality and lesion matching, on synthetic shapes with known values."""

import nibabel as nib
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage
from scipy.spatial.transform import Rotation

from zoo.metrics.lesion_matching import VisitLesions, match_lesions
from zoo.metrics.midline import classify_side, estimate_midline
from zoo.metrics.probability_summary import decode_probability_summary, summarize_probabilities
from zoo.metrics.rano import (
    is_measurable,
    measure_diameters,
    measure_solid_lesions,
    sum_target_products,
)
from zoo.metrics.volumes import find_lesion_components, measure_lesions

seeds = st.integers(0, 10_000)
ORIGIN = np.zeros(3)


def make_coordinates(spacing, half_size_mm, seed=0):
    """Return the (X, Y, Z, 3) coordinates in mm of a grid with a random subvoxel offset."""
    rng = np.random.default_rng(seed)
    axes = [np.arange(-half_size_mm, half_size_mm, step) + rng.uniform(0, step) for step in spacing]
    return np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1)


def make_sphere(coordinates, diameter, centre=(0, 0, 0)):
    return np.linalg.norm(coordinates - centre, axis=-1) <= diameter / 2


def get_measurable_diameters(enhancing, spacing, slice_mm=None):
    masks = {"wt": np.ones_like(enhancing), "et": enhancing}
    (lesion,) = measure_lesions(masks, np.diag([*spacing, 1]))
    return [
        (diameters["longest_mm"], diameters["perpendicular_mm"])
        for diameters in lesion["enhancing_lesions"]
        if is_measurable(diameters, slice_mm or spacing[2])
    ]


@given(seeds)
@settings(max_examples=12)
def test_ellipsoid_diameters_at_any_angle_and_spacing(seed):
    rng = np.random.default_rng(seed)
    spacing, radii = rng.uniform(0.6, [1.5, 1.5, 3]), rng.uniform(8, 18, 3)
    to_sphere = Rotation.random(random_state=seed).as_matrix() / radii
    mask = make_sphere(make_coordinates(spacing, 20, seed) @ to_sphere, 2)
    (actual,) = measure_solid_lesions(mask, mask, np.diag(spacing))
    expected = 2 / np.sqrt(np.linalg.eigvalsh((to_sphere @ to_sphere.T)[:2, :2]))
    assert [actual.longest_mm, actual.perpendicular_mm] == pytest.approx(
        expected, abs=max(spacing[:2])
    )


@given(seeds)
@settings(max_examples=15)
def test_diameters_of_any_shape_are_perpendicular_crossing_and_inside(seed):
    noise = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(26, 26)), 3)
    labels, _ = ndimage.label(np.pad(noise > np.median(noise), 2), np.ones((3, 3)))
    section = labels == np.bincount(labels[labels > 0]).argmax()
    actual = measure_diameters(section, np.eye(3), ORIGIN)
    (a, b), (c, d) = actual.endpoints[..., :2]
    assert (b - a) @ (d - c) == pytest.approx(0, abs=1e-6)
    lengths = np.linalg.norm([b - a, d - c], axis=1)
    assert lengths == pytest.approx([actual.longest_mm, actual.perpendicular_mm])
    crossing = np.linalg.solve(np.transpose([b - a, c - d]), c - a)
    assert crossing == pytest.approx([0.5, 0.5], abs=0.5 + 1e-6)
    points = np.concatenate([np.linspace(a, b), np.linspace(c, d)])
    assert np.linalg.norm(points[:, None] - np.argwhere(section), axis=2).min(axis=1).max() < 1
    inscribed_diameter = 2 * ndimage.distance_transform_edt(section).max() - 1
    assert actual.product_mm2 >= (inscribed_diameter - 1) ** 2


@pytest.mark.parametrize(
    ("diameter", "wall", "spacing"),
    [(40, 2, (1, 1, 1)), (40, 2, (1, 1, 5)), (30, 3, (1, 1, 1)), (44, 4, (0.8, 0.8, 2))],
)
def test_thin_shell_is_not_measurable_but_its_nodule_is(diameter, wall, spacing):
    coordinates = make_coordinates(spacing, 26)
    shell = make_sphere(coordinates, diameter) & ~make_sphere(coordinates, diameter - 2 * wall)
    assert get_measurable_diameters(shell, spacing) == []
    nodule = make_sphere(coordinates, 16, (diameter / 2 - 8, 0, 0))
    (actual,) = get_measurable_diameters(shell | nodule, spacing)
    assert 15 <= actual[1] <= actual[0] <= 22


@pytest.mark.parametrize(
    ("diameter", "slice_mm", "slice_count", "expected"),
    [(11, 7, 1, 0), (30, 7, 1, 0), (30, 1, 1, 0), (12, 7, 2, 0), (16, 7, 2, 1), (12, 4, 2, 1)],
)
def test_disc_needs_two_slices_and_twice_their_thickness(diameter, slice_mm, slice_count, expected):
    enhancing = np.zeros((40, 40, 4), bool)
    disc = make_sphere(make_coordinates((1, 1, 40), 20) * [1, 1, 0], diameter)
    enhancing[..., 1 : 1 + slice_count] = disc
    assert len(get_measurable_diameters(enhancing, (1, 1, slice_mm))) == expected


@pytest.mark.parametrize(("second_diameter", "is_bridged"), [(12, False), (20, False), (14, True)])
def test_each_enhancing_nodule_in_one_oedema_is_measured(second_diameter, is_bridged):
    coordinates = make_coordinates((1, 1, 1), 32)[:, 18:46, 18:46]
    enhancing = make_sphere(coordinates, 24, (-18, 0, 0))
    enhancing |= make_sphere(coordinates, second_diameter, (18, 0, 0))
    enhancing[14:50, 14, 14] |= is_bridged
    first, second = get_measurable_diameters(enhancing, (1, 1, 1))
    assert first == pytest.approx((24, 24), abs=2)
    assert second == pytest.approx((second_diameter, second_diameter), abs=2 if is_bridged else 1)


@pytest.mark.parametrize(("is_centre_necrotic", "expected_count"), [(True, 1), (False, 2)])
def test_nodules_on_one_rim_are_one_lesion_only_around_necrosis(is_centre_necrotic, expected_count):
    coordinates = make_coordinates((1, 1, 1), 24)
    tumour = make_sphere(coordinates, 44)
    enhancing = tumour & ~make_sphere(coordinates, 40)
    for offset in (-15, 15):
        enhancing |= make_sphere(coordinates, 14, (offset, 0, 0))
    masks = {"wt": tumour, "tc": tumour if is_centre_necrotic else enhancing, "et": enhancing}
    assert len(measure_lesions(masks, np.eye(4))[0]["enhancing_lesions"]) == expected_count


def test_sum_of_products_has_at_most_three_targets():
    assert sum_target_products([100, 400, 120, 300, 200]) == 900
    assert sum_target_products([]) == 0


def test_empty_mask_and_single_voxel_have_no_diameters():
    for mask in (np.zeros((2, 2, 2), bool), np.ones((1, 1, 1), bool)):
        assert measure_solid_lesions(mask, mask, np.eye(3)) == []


@given(st.permutations(range(3)), st.lists(st.sampled_from([1, -1]), min_size=3, max_size=3))
@settings(max_examples=10)
def test_axis_order_does_not_change_measurements(order, flips):
    tumour = make_sphere(make_coordinates((1, 1, 2), 16) / [12, 7, 15], 2)
    image = nib.Nifti1Image(tumour.view(np.uint8), np.diag([1, 1, 2, 1]))
    expected, actual = (
        measure_lesions(dict.fromkeys(("wt", "et"), np.asarray(each.dataobj) > 0), each.affine)
        for each in (image, image.as_reoriented(np.transpose([order, flips])))
    )
    assert actual == expected and actual[0]["rano"]["longest_mm"] == pytest.approx(24, abs=1)


@given(st.integers(-30, 30), st.integers(-30, 30), st.integers(-200, 200))
@settings(max_examples=8)
def test_side_is_relative_to_the_brain_not_the_scanner(yaw, roll, shift):
    rotation = Rotation.from_euler("zy", [yaw, roll], degrees=True).as_matrix()
    coordinates = make_coordinates((3, 3, 3), 96)
    anatomical = coordinates @ rotation
    brain = make_sphere(anatomical / [68, 86, 52], 2)
    brain |= make_sphere((anatomical - [0, -45, -45]) / [45, 30, 25], 2)
    affine = nib.affines.from_matvec(3 * np.eye(3), coordinates[0, 0, 0] + shift)
    plane = estimate_midline(brain, affine)
    for y, z in ((70, 0), (-70, 0), (0, 45)):
        points = [np.array([[x, y, z]]) @ rotation.T + shift for x in (-4, 4)]
        assert [classify_side(point, plane) for point in points] == ["left", "right"]
        assert classify_side(np.concatenate(points), plane) == "bilateral"
    assert classify_side(points[0], None) == "unknown"


MOTION = nib.affines.from_matvec(Rotation.random(random_state=1).as_matrix(), [40, -9, 7])


def draw_spheres(spheres):
    """Return a probability map of spheres on a line, each (position, radius[, probability])."""
    x, y, z = np.ogrid[:70, -13:13, -13:13]
    values = np.zeros((70, 26, 26), np.float32)
    for position, radius, *probability in spheres:
        values[(x - position) ** 2 + y**2 + z**2 <= radius**2] = (
            probability[0] if probability else 1
        )
    return values


def match_spheres(before, after):
    """Match two visits, each a list of spheres by region. The later visit has moved."""
    visits = []
    for spheres, affine in ((before, np.eye(4)), (after, MOTION)):
        probabilities = {region: draw_spheres(value) for region, value in spheres.items()}
        masks = {region: values > 0.5 for region, values in probabilities.items()}
        maps = decode_probability_summary(summarize_probabilities(probabilities, affine))
        visits.append(VisitLesions(find_lesion_components(masks, affine, min_volume_ml=0), maps))
    return match_lesions(*visits, MOTION)


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ([(15, 6)], [(15, 9)], ["grown"]),
        ([(15, 9)], [(15, 5), (50, 6)], ["new", "shrunk"]),
        ([(15, 9), (50, 6)], [(15, 9)], ["gone", "unchanged"]),
        ([(15, 9)], [(15, 9), (50, 2)], ["unchanged"]),  # under the size threshold
        ([(15, 9)], [(15, 9), (32, 6)], ["new", "unchanged"]),  # two voxels from the old lesion
        ([(15, 5), (28, 5)], [(15, 5), (28, 5)], ["unchanged", "unchanged"]),
        ([(15, 5), (28, 5)], [(21, 11)], ["merged"]),
        ([(21, 11)], [(15, 5), (28, 5)], ["split"]),
        ([(15, 3)], [(22, 3)], ["unchanged"]),  # within 5 mm, without overlap
        ([(15, 1)], [(15, 6)], ["new"]),
        ([(15, 2.8)], [(15, 3)], ["unchanged"]),  # just crosses the size threshold
        ([], [], []),
        ([(50, 6, 0.05)], [(50, 6)], ["new"]),
        ([(50, 6, 0.15)], [(50, 6)], ["uncertain"]),
        ([(50, 6)], [(50, 5, 0.5)], ["uncertain"]),
        ([], [(50, 6, 0.6)], ["uncertain"]),
        ([(15, 9, 0.4), (15, 7)], [(15, 8.5)], ["uncertain"]),
        ([(15, 8, 0.4), (15, 7)], [(15, 11)], ["grown"]),
    ],
)
def test_lesion_changes_are_classified(before, after, expected):
    matches = match_spheres({"wt": before}, {"wt": after})
    assert sorted(match.change for match in matches) == expected


@pytest.mark.parametrize(
    ("et_before", "et_after", "wt_radius_after", "expected"),
    [
        ([(20, 7)], [(20, 8.8)], 11.2, "grown"),
        ([(20, 8)], [(20, 5)], 12.5, "shrunk"),
        ([], [(20, 6)], 11, "grown"),
        ([(20, 7)], [(20, 7)], 9, "unchanged"),
        ([(20, 3)], [(20, 2)], 12.5, "grown"),  # too little ET to decide
    ],
)
def test_enhancing_lesion_is_classified_by_its_enhancement(
    et_before, et_after, wt_radius_after, expected
):
    before = {"wt": [(20, 11)], "et": et_before}
    (match,) = match_spheres(before, {"wt": [(20, wt_radius_after)], "et": et_after})
    assert match.change == expected
