"""Whole-image and sliding-window inference, and operations on bounding boxes."""

import itertools
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import torch
from pydantic import Field, model_validator
from torch import Tensor

from zoo_core.options import Options

Box = tuple[slice, ...]  # a bounding box: one slice, with a start and a stop, for each spatial axis
Predict = Callable[[Tensor], Tensor]  # (batch, sequences, X, Y, Z) -> (batch, regions, X, Y, Z)

GPU_WINDOW_BATCH_SIZE = 4


class Tiling(Options):
    """The inference settings of a 3D network."""

    fast: bool = True  # False disables every inference optimisation
    window: Annotated[int, Field(ge=16, le=256)] | None = None  # in voxels; None is a single pass
    overlap: float = Field(0.5, ge=0, le=0.75)  # the fraction that adjacent windows share

    @model_validator(mode="before")
    @classmethod
    def _drop_obsolete_key(cls, values: Any) -> Any:
        """Ignore "coarse", which stored checkpoints contain and their digests include."""
        if isinstance(values, dict):
            return {key: value for key, value in values.items() if key != "coarse"}
        return values


def tiled(predict: Predict, image: Tensor, tiling: Tiling, multiple: int) -> Tensor:
    """Run `predict` on `image` in a single pass, or in sliding windows with Gaussian weights.

    Args:
        predict: Maps (batch, sequences, X, Y, Z) images to (batch, regions, X, Y, Z) values.
        image: A (sequences, X, Y, Z) tensor of any size.
        tiling: The window size and overlap.
        multiple: The input of `predict` is zero-padded so that each side is a multiple of this.

    Returns:
        A (regions, X, Y, Z) tensor with the spatial shape of `image`.
    """
    shape = image.shape[1:]
    if tiling.window is None:
        return padded(predict, image[None], [round_up(size, multiple) for size in shape])[0]
    # Importing MONAI takes seconds, and no shipped model uses windows by default.
    from monai.data.utils import compute_importance_map

    window_size = round_up(tiling.window, multiple)
    weight = compute_importance_map((window_size,) * 3, "gaussian", device=image.device)
    batch_size = GPU_WINDOW_BATCH_SIZE if image.is_cuda and tiling.fast else 1

    def predict_windows(images: Tensor) -> Tensor:
        boxes = compute_window_boxes(images.shape[2:], window_size, tiling.overlap)
        return blended(predict, images[0], boxes, weight, batch_size)[None]

    return padded(predict_windows, image[None], [max(size, window_size) for size in shape])[0]


def round_up(size: int, multiple: int) -> int:
    """Return the smallest multiple of `multiple` that is at least `size`."""
    return (size + multiple - 1) // multiple * multiple


def padded(predict: Predict, batch: Tensor, shape: Sequence[int]) -> Tensor:
    """Zero-pad `batch` symmetrically to the spatial `shape`, run `predict`, and crop its output."""
    sizes = batch.shape[2:]
    if tuple(sizes) == tuple(shape):
        return predict(batch)
    starts = [(padded_size - size) // 2 for padded_size, size in zip(shape, sizes, strict=True)]
    box = [slice(start, start + size) for start, size in zip(starts, sizes, strict=True)]
    padded_batch = batch.new_zeros(*batch.shape[:2], *shape)
    padded_batch[:, :, *box] = batch
    return predict(padded_batch)[:, :, *box]


def compute_window_boxes(shape: Sequence[int], window_size: int, overlap: float) -> list[Box]:
    """Return cubic windows at a fixed stride. The last one on each axis ends at the border."""
    stride = max(int(window_size * (1 - overlap)), 1)
    last_starts = [max(size - window_size, 0) for size in shape]
    corners = itertools.product(*([*range(0, last, stride), last] for last in last_starts))
    return [tuple(slice(start, start + window_size) for start in corner) for corner in corners]


def blended(
    predict: Predict, image: Tensor, boxes: Sequence[Box], weight: Tensor, batch: int = 1
) -> Tensor:
    """Return the weighted mean of the windows' predictions, as (regions, X, Y, Z).

    Args:
        predict: The function to run on each batch of windows.
        image: A (sequences, X, Y, Z) tensor.
        boxes: Windows of equal size that together cover `image`.
        weight: The importance map, with the spatial shape of one window.
        batch: The number of windows in each call of `predict`.
    """
    weight_sum = torch.zeros_like(image[0])
    output_sum = None
    for batch_boxes in itertools.batched(boxes, batch, strict=False):
        outputs = predict(torch.stack([image[:, *box] for box in batch_boxes]))
        if output_sum is None:
            output_sum = image.new_zeros(outputs.shape[1], *weight_sum.shape)
        for box, output in zip(batch_boxes, outputs, strict=True):
            output_sum[:, *box] += output * weight
            weight_sum[box] += weight
    assert output_sum is not None
    return output_sum / weight_sum


def widen(box: Box, margin: int, shape: Sequence[int]) -> Box:
    """Expand `box` by `margin` voxels on every side, clipped to an image of `shape`."""
    return tuple(
        slice(max(span.start - margin, 0), min(span.stop + margin, size))
        for span, size in zip(box, shape, strict=True)
    )


def inside(box: Box, outer: Box) -> Box:
    """Return `box` in coordinates relative to the first corner of `outer`, which contains it."""
    return tuple(
        slice(span.start - outer_span.start, span.stop - outer_span.start)
        for span, outer_span in zip(box, outer, strict=True)
    )


def arrange(boxes: Sequence[Box], shape: Sequence[int], multiple: int, min_size: int) -> list[Box]:
    """Expand `boxes` to valid network input sizes, and merge them until they are disjoint.

    Each side becomes a multiple of `multiple` of at least `min_size`, unless the image is smaller.
    The boxes stay within an image of `shape`.
    """

    def expand_span(span: slice, limit: int) -> slice:
        size = min(round_up(max(span.stop - span.start, min_size), multiple), limit)
        start = min(max((span.start + span.stop - size) // 2, 0), limit - size)
        return slice(start, start + size)

    pending = list(boxes)
    accepted: list[tuple[Box, Box]] = []  # each box before and after its expansion
    while pending:
        box = pending.pop()
        expanded = tuple(map(expand_span, box, shape, strict=True))
        for index, (other, other_expanded) in enumerate(accepted):
            if _boxes_intersect(expanded, other_expanded):
                del accepted[index]
                pending.append(_merge_boxes(box, other))
                break
        else:
            accepted.append((box, expanded))
    return [expanded for _, expanded in accepted]


def _boxes_intersect(first: Box, second: Box) -> bool:
    return all(a.start < b.stop and b.start < a.stop for a, b in zip(first, second, strict=True))


def _merge_boxes(first: Box, second: Box) -> Box:
    pairs = zip(first, second, strict=True)
    return tuple(slice(min(a.start, b.start), max(a.stop, b.stop)) for a, b in pairs)
