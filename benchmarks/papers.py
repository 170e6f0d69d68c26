"""Each paper's network at full size: our fast path, and the same network run naively.

Naive is eager, in the default layout, with `InstanceNorm`, on every window, step and slice.
No weights of this size exist, so the reference mask replaces the region-of-interest search.
"""

import statistics
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from harness import Row, Setup, measure_seconds
from zoo.prediction.model import NetworkModel
from zoo.preprocessing.reference_masks import read_reference
from zoo.preprocessing.scan import read_scan
from zoo_core.interfaces import Run
from zoo_core.networks import tiling
from zoo_core.scans.normalisation import Preprocessing
from zoo_core.testing.random_checkpoint import untrained
from zoo_diffbts.roi_search import ROI_MARGIN_MM, SCOUT_OVERLAP, find_component_boxes
from zoo_diffbts.segmenter import DiffBTS, Sampling

DIFFBTS, PGRNET = "DiffBTS at paper size, ten guided steps", "PGR-Net, released layout"
WINDOW, SLICE_STACK_SHAPE = 96, (155, 4, 160, 160)


def create_naive_model(recipe: str, instance_norm: type[nn.Module], device: str) -> NetworkModel:
    """Return an untrained model on the plain path, with `instance_norm` layers."""
    model = NetworkModel(untrained(recipe), device, fast=False)
    for layers in [
        module for module in model.segmenter.modules() if isinstance(module, nn.Sequential)
    ]:
        for index, layer in enumerate(layers):
            if isinstance(layer, nn.GroupNorm):
                layers[index] = instance_norm(layer.num_channels, affine=True).to(device)
    return model


def estimate_diffbts_seconds(model: NetworkModel, passes: list[int]) -> tuple[float, str]:
    """Time one guided step on a window, which is two passes, and scale it to the median case."""
    image = torch.randn(1, 4, *[WINDOW] * 3, device=model.device)
    settings, run = model.settings.changed({"steps": 1}), Run(torch.Generator(model.device))
    segmenter = model.segmenter
    assert isinstance(segmenter, DiffBTS) and isinstance(settings, Sampling)
    pass_seconds = measure_seconds(lambda: segmenter.sample(image, settings, run).sum().item()) / 2
    count = statistics.median(passes)
    return count * pass_seconds, f"estimate: {count:.0f} passes of {pass_seconds:.1f} s"


def count_roi_passes(tumour: Tensor) -> int:
    """Return the forward passes of the fast path if its search finds the mask `tumour`."""
    candidates = [
        tiling.widen(box, ROI_MARGIN_MM, tumour.shape) for box in find_component_boxes(tumour)
    ]
    boxes = tiling.arrange(candidates, tumour.shape, 8, WINDOW)
    roi_window_count = sum(
        len(tiling.compute_window_boxes(tumour[box].shape, WINDOW, 0.5)) for box in boxes
    )
    return (
        len(tiling.compute_window_boxes(tumour.shape, WINDOW, SCOUT_OVERLAP))
        + 20 * roi_window_count
    )


@torch.inference_mode()
def time_naive_networks(setup: Setup) -> Iterator[Row]:
    """Time both networks without any optimisation."""
    passes = [
        20 * len(tiling.compute_window_boxes(read_scan(case).brain.shape, WINDOW, 0.5))
        for case in setup.list_cases()
    ]
    duration, note = estimate_diffbts_seconds(
        create_naive_model("diffbts-paper", nn.InstanceNorm3d, setup.device), passes
    )
    yield Row(f"{DIFFBTS}, naive", duration, note=note)
    network = create_naive_model("pgrnet-released", nn.InstanceNorm2d, setup.device).segmenter
    batches = torch.randn(*SLICE_STACK_SHAPE, device=setup.device).split(24)  # as its authors do
    yield Row(
        f"{PGRNET}, naive",
        measure_seconds(lambda: [network(batch)[0].sum().item() for batch in batches]),
    )


@torch.inference_mode()
def time_optimized_networks(setup: Setup) -> Iterator[Row]:
    """Time both networks on the fast path."""
    cases = setup.list_cases()
    tumours = [torch.from_numpy(read_reference(case, read_scan(case))["wt"]) for case in cases]
    model = NetworkModel(untrained("diffbts-paper"), setup.device)
    duration, note = estimate_diffbts_seconds(model, list(map(count_roi_passes, tumours)))
    yield Row(DIFFBTS, duration, f"{DIFFBTS}, naive", note)

    # Untrained weights find tumour in every slice, so mark the true ones and override the logits.
    median_index = len(cases) // 2
    image = torch.from_numpy(Preprocessing()(read_scan(cases[median_index])))
    image[0, 0, 0] = 1e3 * tumours[median_index].flatten(0, 1).any(0)

    def override_logits(_: nn.Module, inputs: tuple, outputs: tuple) -> tuple:
        has_tumour = inputs[0][:, 0].flatten(1).amax(1) > 100
        return outputs[0] * 0 + (20.0 * has_tumour - 10).view(-1, 1, 1, 1), outputs[1]

    model = NetworkModel(untrained("pgrnet-released"), setup.device)
    model.segmenter.register_forward_hook(override_logits)
    image, run = image.to(model.device), Run(torch.Generator(model.device))
    duration = measure_seconds(
        lambda: model.segmenter.segment(image, model.settings, run).sum().item()
    )
    yield Row(PGRNET, duration, f"{PGRNET}, naive", "the case with the median tumour")
