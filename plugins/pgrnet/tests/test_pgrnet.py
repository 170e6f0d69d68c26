import math
import os
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import torch

import zoo
from zoo.datasets.discovery import find_cases
from zoo.prediction.model import NetworkModel
from zoo.preprocessing.reference_masks import read_reference
from zoo_core.errors import ZooError
from zoo_core.interfaces import Run
from zoo_core.testing.phantom import make_phantom_images
from zoo_core.testing.random_checkpoint import untrained
from zoo_pgrnet import reasoning
from zoo_pgrnet.config import PGRConfig, Slicing
from zoo_pgrnet.priors import FRAME_SIZE, fit_templates
from zoo_pgrnet.retention import MapRetention, Retention, compute_retention
from zoo_pgrnet.rois import build_rois, compute_wings_weight
from zoo_pgrnet.segmenter import PGRNet

SMALL = {"widths": (4, 4, 8, 8, 8), "key_width": 4}
CPU = torch.device("cpu")


def sample_noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def create_small_network(**options):
    torch.manual_seed(0)
    network = PGRNet(PGRConfig(**SMALL | options))
    network.templates.copy_(torch.tensor([[66 + 3 * n, 94 - 3 * n, 10 + 4 * n] for n in range(10)]))
    return network


def count_parameters(module):
    return sum(parameter.numel() for parameter in module.parameters())


@pytest.mark.parametrize(
    ("options", "count"),
    [({}, 8_636_299), ({"variant": "A"}, 7_763_395), ({"layout": "released"}, 7_374_788)],
)
def test_parameter_counts(options, count):
    with torch.device("meta"):
        assert count_parameters(PGRNet(PGRConfig(**options))) == count
        assert count_parameters(Retention(48, 64)) == 48**2 + 1537 * 48 + 1024


def test_parallel_retention_equals_the_recurrence():
    query, key, value = sample_noise(3, 4, 64, 8).double()
    gamma = 1 - 2.0 ** (-5 - torch.arange(4))
    state, outputs = torch.zeros(4, 8, 8), []
    for n in range(64):
        state = gamma[:, None, None] * state + key[:, n, :, None] * value[:, n, None]
        outputs.append((query[:, n, None] @ state)[:, 0])
    parallel = compute_retention(query, key, value, normalise=False)
    assert torch.allclose(parallel, torch.stack(outputs, 1), atol=1e-4)


def test_roi_retention_equals_retention_on_each_crop():
    retention, x = MapRetention(4, 4), sample_noise(2, 4, 32, 32)
    rois = build_rois(((80, 80, 20), (70, 90, 8)), (32, 32), 1, CPU)
    active, weights = (
        torch.tensor([[True, True], [False, True]]),
        torch.tensor([[0.3, 0.7], [0, 1]]),
    )
    expected = x.clone()
    for k, box in enumerate([np.s_[..., 6:26, 6:26], np.s_[..., 2:10, 22:30]]):
        expected[box] += weights[:, k].view(-1, 1, 1, 1) * retention(x[box])
    tokens = super(MapRetention, retention).forward
    assert torch.allclose(
        reasoning.apply_roi_retention(x, tokens, active, weights, rois), expected, atol=1e-5
    )


def test_the_guidance_map():
    inside, edge, outside = compute_wings_weight(torch.tensor([0, 20, 20.001]), side=40).tolist()
    assert inside == 1
    assert edge == pytest.approx(0.800737, abs=1e-6) == pytest.approx(math.exp(-2 / 9))
    assert outside == pytest.approx(edge, abs=1e-4)


def test_the_decision_falls_back_on_a_tie_and_opens_the_mask():
    confidences = torch.tensor([[0.1, 0.9, 0], [0.5, 0.5, 0]])
    decision = reasoning.select_roi([confidences] * 4, 3, PGRConfig())
    assert (
        decision.roi_index[0] == 1
        and decision.gate_value[0] > 0.99
        and decision.gate_value[1] < 0.1
    )
    rois = build_rois(((80, 80, 8),) * 3, (32, 32), 1, CPU)
    certain = decision._replace(gate_value=torch.tensor([1.0, 0.0]))
    hard, floored = (
        reasoning.compute_decoder_mask(certain, rois, floor)[:, 0] for floor in (0, 0.5)
    )
    assert (hard[0, 16, 16], hard[0, 0, 0], floored[0, 0, 0]) == (1, 0, 0.5)
    assert hard[1].eq(1).all()


@pytest.mark.parametrize("layout", ["paper", "released"])
def test_a_slice_does_not_depend_on_its_batch(layout):
    network, slices = create_small_network(layout=layout).eval(), sample_noise(3, 4, 48, 64)
    assert torch.allclose(network(slices)[0][1:2], network(slices[1:2])[0], atol=1e-4)


@pytest.mark.parametrize("options", [*({"variant": v} for v in "DEF"), {"layout": "released"}])
def test_every_scorer_gets_a_gradient(options):
    network = create_small_network(widths=(16,) * 5, **options)
    network(sample_noise(2, 4, 48, 48))[0].square().mean().backward()
    scorers = [p for name, p in network.named_parameters() if "scorer" in name and p.ndim == 2]
    assert scorers and all(p.grad.abs().sum() > 0 for p in scorers)


def test_each_ablation_changes_the_output():
    full, slices, outputs = create_small_network().state_dict(), sample_noise(1, 4, 48, 48), []
    for variant in "ABCDEF":
        network = create_small_network(variant=variant)
        network.load_state_dict(full, strict=False)
        outputs.append(network(slices)[0])
    assert all(not torch.allclose(outputs[n], outputs[n + 1]) for n in range(5))


def test_the_roi_loss_prefers_the_box_on_the_tumour():
    rois, tumour = build_rois(((70, 70, 8), (90, 90, 8)), (32, 32), 1, CPU), torch.zeros(2, 32, 32)
    tumour[0, 22:30, 22:30] = 1  # the second slice is healthy, and teaches nothing
    decision = reasoning.select_roi([torch.tensor([[0.2, 0.8]] * 2)], 2, PGRConfig())
    assert reasoning.compute_roi_loss(decision, tumour, rois).item() == pytest.approx(
        -math.log(0.8) / 2
    )


@pytest.mark.parametrize("procedure", ["paper", "released"])
def test_priors_find_the_usual_positions_and_sizes(procedure):
    mask = np.zeros((140, 180, 12), bool)
    mask[10:34, 20:44, :5] = mask[80:130, 100:150, 2:9] = True
    fitted = fit_templates([mask], procedure, 4)
    assert sorted(fitted.tolist()) == [[0, 0, 0], [0, 0, 0], [32, 22, 24], [115, 115, 50]]
    assert fit_templates([mask & False], procedure, 2).tolist() == [[80, 80, 160], [0, 0, 0]]


def test_a_wide_brain_loses_nothing_and_empty_slices_cost_nothing():
    network, seen = create_small_network(head_bias=5).eval(), []
    network.register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0])))
    image, run = sample_noise(4, 171, 190, 12), Run(torch.Generator())
    image[..., 3:9] = 0
    with torch.no_grad():
        result = network.segment(image, Slicing(), run)
    assert (result[..., :3] > 0.5).all() and (result[..., 9:] > 0.5).all()
    assert sum(seen) == len(run.details["roi_of_slice"]) == 6
    assert 0 <= run.details["fallback_rate"] <= 1


def test_a_timm_encoder_starts_pretrained_and_loads_without_a_download(monkeypatch):
    import timm

    options = {"encoder": "resnet18.a1_in1k", "context": (0,)}
    network = create_small_network(**options)
    network.study([torch.ones(30, 30, 2, dtype=torch.bool)])
    published = timm.create_model("resnet18.a1_in1k", pretrained=True)
    assert torch.equal(
        network.network.encoder.layer2[0].conv1.weight, published.layer2[0].conv1.weight
    )

    monkeypatch.setattr("timm.models._builder.load_pretrained", lambda *_, **__: pytest.fail())
    model = NetworkModel(untrained("pgrnet", config=options), "cpu")
    assert model.segmenter(sample_noise(1, 4, 32, 48))[0].shape == (1, 3, 32, 48)
    with pytest.raises(ZooError, match="encoder"):
        PGRConfig.parse({"encoder": "hf-hub:someone/something"})


def find_voxels_outside_roi(result):
    """Where the decoder was masked: outside the winning circle, on slices without a fallback."""
    shape = result.scan.brain.shape
    rows, columns = (np.arange(n) - n / 2 + FRAME_SIZE / 2 for n in shape[:2])
    outside = np.zeros(shape, bool)
    for z, roi in result.details["roi_of_slice"].items():
        if roi is not None:
            row, column, side = result.details["roi_templates"][roi]
            outside[..., int(z)] = np.hypot(rows[:, None] - row, columns - column) > side / 2 + 1
    return outside


def add_mirrored_tumour(images, tumour):
    """A second lesion: the half of the brain with the tumour, mirrored over the other."""
    volumes = {name: np.asarray(image.dataobj) for name, image in images.items()}
    half = len(tumour) // 2
    kept = np.arange(len(tumour)) < half
    kept = (kept if tumour[:half].sum() > tumour[half:].sum() else ~kept)[:, None, None]
    doubled = {
        name: nib.Nifti1Image(np.where(kept, volume, volume[::-1]), images[name].affine)
        for name, volume in volumes.items()
    }
    return doubled, tumour & kept, (tumour & kept)[::-1]


def check_both_lesions(images):
    tumour = np.asarray(images.pop("seg").dataobj) > 0
    doubled, *lesions = add_mirrored_tumour(images, tumour)
    result = zoo.load("pgrnet-brats21", device="cpu").predict(**doubled, check_content=False)
    fitted = np.asarray(result.labels.dataobj) > 0
    assert all(fitted[lesion].mean() > 0.8 for lesion in lesions)
    outside = result.scan.geometry.to_model_grid(lesions[0] | lesions[1]) & find_voxels_outside_roi(
        result
    )
    assert outside.sum() > 5000 and result.masks["wt"][outside].mean() > 0.8


def test_a_second_distant_lesion_is_segmented():
    check_both_lesions(make_phantom_images(seed=0))


@pytest.mark.skipif("ZOO_DATA" not in os.environ, reason="ZOO_DATA is not set")
def test_real_tumour_outside_the_roi_is_segmented():
    cases = find_cases([Path(os.environ["ZOO_DATA"]) / "val"])
    model, hits, voxels = zoo.load("pgrnet-brats21", device="cpu"), 0, 0
    for case in cases[::3]:
        result = model.predict(case)
        outside = read_reference(case, result.scan)["wt"] & find_voxels_outside_roi(result)
        hits, voxels = hits + result.masks["wt"][outside].sum(), voxels + outside.sum()
    print(f"{hits / voxels:.0%} of {voxels} tumour voxels outside the ROI")
    assert voxels > 10_000 and hits / voxels > 0.7
    files = {**cases[4].sequences, "seg": cases[4].reference}
    check_both_lesions({name: nib.load(path) for name, path in files.items()})
