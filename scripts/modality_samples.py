"""Build the samples on which the modality classifier of quality control is fitted."""

from collections.abc import Iterator
from itertools import combinations
from typing import NamedTuple

import numpy as np

from simulated_modalities import (
    simulate_dwi_from_t2,
    simulate_modality,
    simulate_rescan,
    simulate_scanner,
)
from zoo.preprocessing.quality_control.features import (
    DownsampledScan,
    compute_sequence_features,
    downsample_scan,
    make_downsampled_scan,
)
from zoo.preprocessing.quality_control.modality_classifier import (
    UNSUPPORTED_MODALITIES,
    build_modality_features,
)
from zoo_core.names import SEQUENCES
from zoo_core.testing.phantom import make_phantom_images


class LabelledScan(NamedTuple):
    """A correctly named case."""

    names: list[str]
    scan: DownsampledScan
    is_phantom: bool = False


class Sample(NamedTuple):
    """One input of the modality classifier."""

    features: np.ndarray
    label: str  # the true class
    given_as: str  # the sequence name that it is presented under
    context: tuple[str, ...]  # the other sequences that it is compared with
    is_degraded: bool
    is_phantom: bool


def make_phantom_scans(count: int, rng: np.random.Generator) -> Iterator[LabelledScan]:
    """Yield phantoms from 24 mm up to life size. Most are miniatures, as in tests."""
    for index in range(count):
        size = rng.uniform(70, 170) if index % 6 == 0 else rng.uniform(26, 64)
        x, y, z = (size * rng.uniform((0.9, 1, 0.8), (1, 1.2, 1))).astype(int).tolist()
        images = make_phantom_images(seed=int(rng.integers(1000, 2**31)), shape=(x, y, z))
        volumes = {name: images[name].get_fdata(dtype=np.float32) for name in SEQUENCES}
        scan = downsample_scan(volumes, {name: values > 0 for name, values in volumes.items()})
        yield LabelledScan(list(SEQUENCES), scan, is_phantom=True)


def degrade_scan(
    images: list[np.ndarray], mask: np.ndarray, rng: np.random.Generator
) -> DownsampledScan:
    """Return `images` as from another scanner, sometimes with a partial field of view."""
    if rng.random() < 0.3:
        heights = np.tensordot(rng.normal(size=3) ** 3, np.indices(mask.shape), 1)
        mask = mask & (heights < np.quantile(heights[mask], rng.uniform(0.35, 0.9)))
    values = np.array([simulate_scanner(image, mask, rng) for image in images], np.float32)
    return make_downsampled_scan(values, np.broadcast_to(mask, values.shape), 3)


def iter_contexts(names: list[str], given_as: str) -> Iterator[dict[str, int]]:
    """Yield every subset of the `names` other than `given_as`, with their indices."""
    others = {name: index for index, name in enumerate(names) if name != given_as}
    for size in range(len(others) + 1):
        for subset in combinations(others, size):
            yield {name: others[name] for name in subset}


def make_modality_samples(case: LabelledScan, rng: np.random.Generator) -> Iterator[Sample]:
    """Yield a case's sequences as they are, and then degraded, beside simulated wrong images."""
    names, scan, mask = case.names, case.scan, case.scan.shared_foreground
    features = compute_sequence_features(scan)
    for index, name in enumerate(names):
        for context in iter_contexts(names, name):
            vector = build_modality_features(*features, index, context)
            yield Sample(vector, name, name, tuple(context), False, case.is_phantom)

    for _ in range(2):
        # Each entry is an image, its class and the names that it is presented under.
        entries = [(scan.values[i], name, [name]) for i, name in enumerate(names)]
        if len(names) == len(SEQUENCES):
            for modality in rng.choice(list(UNSUPPORTED_MODALITIES), 2, replace=False).tolist():
                image = simulate_modality(scan, modality, rng)
                entries.append((image, modality, rng.choice(SEQUENCES, 2, replace=False).tolist()))
        if not case.is_phantom:  # a repeated sequence under another name
            index = int(rng.integers(len(names)))
            other_name = rng.choice([name for name in SEQUENCES if name != names[index]]).item()
            repeat = simulate_rescan(scan.values[index], mask, rng)
            entries.append((repeat, names[index], [other_name]))
        images = [image for image, _, _ in entries]
        features = compute_sequence_features(degrade_scan(images, mask, rng))
        for index, (_, label, given_names) in enumerate(entries):
            for name in given_names:
                for context in iter_contexts(names, name):
                    vector = build_modality_features(*features, index, context)
                    yield Sample(vector, label, name, tuple(context), True, case.is_phantom)


def make_dwi_samples(case: LabelledScan, rng: np.random.Generator) -> Iterator[Sample]:
    """Yield two undegraded DWIs as the FLAIR, since they are the hardest images to tell from it."""
    if len(case.names) < len(SEQUENCES):
        return
    scan, mask = case.scan, case.scan.shared_foreground
    dwis = simulate_modality(scan, "dwi", rng), simulate_dwi_from_t2(scan.values[2], mask, rng)
    values = np.array([*scan.values[:3], *dwis], np.float32)
    extended = make_downsampled_scan(values, np.broadcast_to(mask, values.shape), scan.block_mm)
    features = compute_sequence_features(extended)
    for index in (3, 4):
        for context in iter_contexts(case.names, "flair"):
            vector = build_modality_features(*features, index, context)
            yield Sample(vector, "dwi", "flair", tuple(context), False, case.is_phantom)
