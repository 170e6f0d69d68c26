"""ROI priors: square templates of where tumours lie, and how large, learnt from training masks.

A template is (row, column, side) in pixels of a 160 x 160 frame that is centred on the brain.
Rows run from left to right, and columns from posterior to anterior.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Literal

import numpy as np

from zoo_core.files import atomic

FRAME_SIZE = 160
# All lengths are in pixels.
MIN_COMPONENT_SIDE = 10  # smaller components are ignored
MIN_PEAK_SIDE = 20  # the lower bound of the size histogram
MIN_PEAK_DISTANCE = 5
PAPER_CLUSTER_RADIUS = 30
RELEASED_CLUSTER_RADIUS = 40


def find_slice_components(tumours: Iterable[np.ndarray]) -> np.ndarray:
    """Return (row, column, side) of each 4-connected component of each slice (Eqs. 4 to 6)."""
    from scipy import ndimage

    in_plane = np.zeros((3, 3, 3), bool)
    in_plane[:, :, 1] = ndimage.generate_binary_structure(2, 1)
    fitted = []
    for mask in tumours:
        for box in ndimage.find_objects(ndimage.label(mask, in_plane)[0]):
            spans = zip(box[:2], mask.shape[:2], strict=True)
            centre = [(span.start + span.stop - size + FRAME_SIZE) / 2 for span, size in spans]
            fitted.append([*centre, max(span.stop - span.start for span in box[:2])])
    return np.array(fitted).reshape(-1, 3)


def cluster_components(components: np.ndarray, radius: float) -> list[np.ndarray]:
    """Cluster greedily by centre, within `radius` pixels. Return the largest cluster first."""
    groups: list[list[np.ndarray]] = []
    sums = np.zeros((len(components), 2))
    for component in components:
        means = sums[: len(groups)] / np.reshape([len(group) for group in groups], (-1, 1))
        nearby = np.flatnonzero(np.linalg.norm(means - component[:2], axis=1) < radius)
        index = nearby[0] if len(nearby) else len(groups)
        if index == len(groups):
            groups.append([])
        groups[index].append(component)
        sums[index] += component[:2]
    return [np.array(group) for group in sorted(groups, key=len, reverse=True)]


def fit_paper_templates(components: np.ndarray, count: int) -> np.ndarray:
    """Return the size histogram's highest peaks, each at its commonest centre (Eqs. 7 to 11)."""
    from scipy.signal import find_peaks

    components = components[components[:, 2] >= MIN_COMPONENT_SIDE]
    sides = components[:, 2].astype(int)
    histogram = np.append(np.bincount(sides[sides >= MIN_PEAK_SIDE]), 0)
    peaks = find_peaks(histogram, distance=MIN_PEAK_DISTANCE)[0]
    peaks = np.sort(peaks[np.argsort(-histogram[peaks], kind="stable")[:count]])
    if not len(peaks):
        return np.zeros((0, 3))
    nearest = np.abs(sides[:, None] - peaks).argmin(1)
    centres = [
        cluster_components(components[nearest == i], PAPER_CLUSTER_RADIUS)[0][:, :2].mean(0)
        for i in range(len(peaks))
    ]
    return np.column_stack([centres, peaks])


def fit_released_templates(components: np.ndarray, count: int) -> np.ndarray:
    """Cluster by centre and take each cluster's largest side, as the authors' code does."""
    groups = cluster_components(components, RELEASED_CLUSTER_RADIUS)[:count]
    return np.reshape(
        [[*np.trunc(group[:, :2].mean(0)), group[:, 2].max()] for group in groups], (-1, 3)
    )


def fit_templates(
    tumours: Iterable[np.ndarray], procedure: Literal["paper", "released"], count: int
) -> np.ndarray:
    """Return (count, 3) templates in pixels. Unused rows have side 0.

    If `tumours` yield no template, the first row covers the whole frame.
    """
    fit = fit_paper_templates if procedure == "paper" else fit_released_templates
    fitted = fit(find_slice_components(tumours), count)
    if not len(fitted):
        fitted = np.array([[FRAME_SIZE / 2, FRAME_SIZE / 2, FRAME_SIZE]])
    return np.pad(np.rint(fitted), [(0, count - len(fitted)), (0, 0)])


def plot_templates(templates: np.ndarray, path: Path) -> None:
    """Save a figure of the (count, 3) templates to `path`."""
    from matplotlib.figure import Figure
    from matplotlib.patches import Rectangle

    figure = Figure((6.5, 5), layout="constrained")
    axes = figure.subplots()
    for index, (row, column, side) in enumerate(templates):
        if side:
            colour, label = f"C{index}", f"{index}: {side:.0f} mm"
            corner = (row - side / 2, column - side / 2)
            axes.add_patch(Rectangle(corner, side, side, fill=False, color=colour, label=label))
            axes.plot(row, column, "+", color=colour)
    axes.set(xlim=(0, FRAME_SIZE), ylim=(0, FRAME_SIZE), aspect="equal", title="ROI priors")
    axes.set(xlabel="left to right (mm)", ylabel="back to front (mm)")
    figure.legend(loc="outside right upper")
    with atomic(path) as temporary_path:
        figure.savefig(temporary_path)
