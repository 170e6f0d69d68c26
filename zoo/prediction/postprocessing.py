"""Post-processing: removal of small, low-confidence connected components."""

from collections.abc import Mapping

import numpy as np
from scipy import ndimage

from zoo.metrics.volumes import CONNECTIVITY_26
from zoo_core.images.geometry import compute_bounding_box

MIN_COMPONENT_MM3 = 150  # a sphere with a diameter of 7 mm has 180 mm³
CONFIDENCE_THRESHOLD = 0.8
MIN_CONFIDENT_MM3 = 20


def remove_small_components(regions: Mapping[str, np.ndarray]) -> None:
    """Remove small, low-confidence components in place, by clipping their probabilities to 0.5.

    A component is removed if it is smaller than `MIN_COMPONENT_MM3`, and less than
    `MIN_CONFIDENT_MM3` of it exceeds `CONFIDENCE_THRESHOLD`. The regions nested in it are too.

    Args:
        regions: (X, Y, Z) probability maps at 1 mm, from the outermost region to the innermost.
    """
    box = compute_bounding_box(*(values > 0.5 for values in regions.values()))
    maps = [values[box] for values in regions.values()]
    if maps[0].size == 0:
        return
    for depth in range(len(maps)):
        probabilities = np.maximum.reduce(maps[depth:])  # A region includes those nested in it.
        labels, count = ndimage.label(probabilities > 0.5, CONNECTIVITY_26)
        sizes = np.bincount(labels.ravel())
        confident_labels = labels[probabilities > CONFIDENCE_THRESHOLD]
        confident_sizes = np.bincount(confident_labels, minlength=count + 1)
        is_removed = (sizes < MIN_COMPONENT_MM3) & (confident_sizes < MIN_CONFIDENT_MM3)
        is_removed[0] = False  # the background
        removed_voxels = is_removed[labels]
        for values in maps[depth:]:
            np.minimum(values, 0.5, out=values, where=removed_voxels)
