import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from zoo.prediction.model import NetworkModel
from zoo_core.errors import ZooError
from zoo_core.interfaces import Estimate, Run
from zoo_core.testing.random_checkpoint import untrained
from zoo_diffbts.attention import EfficientAttention, WindowAttention
from zoo_diffbts.diffusion import create_schedule
from zoo_diffbts.network import Config, Denoiser
from zoo_diffbts.samplers import DDIM, EdgeBlurringGuidance, blur_gaussian, find_edges
from zoo_diffbts.segmenter import DiffBTS
from zoo_diffbts.step_uncertainty import StepUncertainty, compute_step_weight

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=20)
SHAPE = (1, 3, 12, 12, 12)


def sample_noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def toy_denoiser(x, t):
    cube = torch.full(SHAPE, -3.0)
    cube[..., 4:8, 4:8, 4:8] = 2
    return cube + 0.4 * x.tanh()


@pytest.mark.parametrize(
    ("options", "count"),
    [
        ({}, 7_087_235),
        ({"attention": "off"}, 6_740_483),
        ({"attention": "off", "widths": (64, 64, 128, 256, 512)}, 24_113_155),
    ],
)
def test_parameter_counts(options, count):
    with torch.device("meta"):
        assert sum(p.numel() for p in Denoiser(Config(**options)).parameters()) == count


def test_the_ten_levels():
    levels = create_schedule(10)
    assert [level.t for level in levels] == list(range(999, -1, -111))
    signals = [4.03583e-5, 3.35727e-4, 2.17529e-3, 0.0109842, 0.0432501]
    signals += [0.132865, 0.318625, 0.596809, 0.873605, 0.9999]
    assert [level.signal for level in levels] == pytest.approx(signals, rel=1e-5)
    assert [level.next_signal for level in levels] == pytest.approx([*signals[1:], 1], rel=1e-5)


@seeded
@given(st.integers(0, 1000), st.integers(1, 12))
def test_a_perfect_denoiser_recovers_the_target(seed, steps):
    truth = sample_noise(*SHAPE, seed=seed).sign()
    *_, last = DDIM()(lambda x, t: truth, sample_noise(*SHAPE), create_schedule(steps))
    assert torch.equal(last.clean, truth)


def test_ddim_steps_as_monai_does():
    from monai.networks.schedulers import DDIMScheduler

    monai = DDIMScheduler(1000, "linear_beta", prediction_type="sample", beta_end=0.02)
    monai.num_inference_steps = 9  # a stride of 111
    seen = []

    def denoiser(x, t):
        seen.append(x)
        return toy_denoiser(x, t)

    x = sample_noise(*SHAPE)
    list(DDIM()(denoiser, x, create_schedule(10)))
    for level, ours in zip(create_schedule(10), seen, strict=True):
        assert torch.allclose(ours, x, atol=1e-3)
        x = monai.step(toy_denoiser(x, level.t).clamp(-1, 1), level.t, x)[0]


def run_chain(sampler, denoiser=toy_denoiser):
    return torch.stack(
        [step.clean for step in sampler(denoiser, sample_noise(*SHAPE), create_schedule(10))]
    )


def test_guidance_is_ddim_at_scale_zero_or_without_edges():
    assert torch.equal(run_chain(EdgeBlurringGuidance(scale=0)), run_chain(DDIM()))
    assert not torch.equal(run_chain(EdgeBlurringGuidance()), run_chain(DDIM()))

    def never_certain(x, t):
        return 0.9 * x.tanh()

    assert torch.equal(
        run_chain(EdgeBlurringGuidance(), never_certain), run_chain(DDIM(), never_certain)
    )


def test_guidance_equals_algorithm_1_on_noise_predictions():
    level, x, scale = create_schedule(10)[6], sample_noise(*SHAPE), 0.2
    root, rest = math.sqrt(level.signal), math.sqrt(1 - level.signal)

    def epsilon(sample):
        return (sample - root * toy_denoiser(sample, 0).clamp(-1, 1)) / rest

    clean = toy_denoiser(x, 0).clamp(-1, 1)
    pasted = torch.where(find_edges(clean), root * blur_gaussian(clean, 2) + rest * epsilon(x), x)
    guided = epsilon(pasted) + (1 + scale) * (epsilon(x) - epsilon(pasted))
    ours = EdgeBlurringGuidance(scale=scale).estimate(toy_denoiser, x, level)
    assert torch.allclose(ours.clean, ((x - rest * guided) / root).clamp(-1, 1), atol=1e-5)


def test_the_released_form_also_moves_saturated_voxels():
    level, x = create_schedule(10)[6], sample_noise(*SHAPE)
    released = EdgeBlurringGuidance(scale=0.1, form="released").estimate(toy_denoiser, x, level)
    z = toy_denoiser(x, 0)[0, 0, 0, 0, 0]
    again = -3 + 0.4 * (x[0, 0, 0, 0, 0] + math.sqrt(level.signal) * (-1 - z)).tanh()
    assert released.logits[0, 0, 0, 0, 0].item() == pytest.approx((z + 0.1 * (-1 - again)).item())


def test_the_edges_of_one_voxel():
    clean = -torch.ones(SHAPE)
    clean[..., 6, 6, 6] = 1
    wt, tc, et = find_edges(clean)[0]
    assert tc.sum() == tc[5:8, 5:8, 5:8].sum() == 26 and not tc[6, 6, 6]
    assert torch.equal(tc, et)
    assert wt.sum() == wt[4:9, 4:9, 4:9].sum() == 125


def test_the_blur_has_the_released_taps_on_two_axes():
    point = torch.zeros(1, 1, 11, 19, 19)
    point[..., 5, 9, 9] = 1
    blurred = blur_gaussian(point, 2)[0, 0]
    taps = [0.1048, 0.1095, 0.1129, 0.1150, 0.1157]
    assert blurred[5].sum(0)[5:10].tolist() == pytest.approx(taps, abs=1e-4)
    assert blurred[4].sum() == 0 < blur_gaussian(point, 3)[0, 0, 4].sum()


def test_step_weights():
    assert compute_step_weight(0, 10, torch.zeros(())).item() == pytest.approx(1.409218, abs=1e-6)
    assert compute_step_weight(9, 10, torch.zeros(())).item() == pytest.approx(1.612350, abs=1e-6)


def test_fusion_is_foreground_where_the_weighted_vote_is_positive():
    logits = 2 * sample_noise(10, *SHAPE)
    vote = sum(compute_step_weight(i, 10, z) * z.clamp(-1, 1) for i, z in enumerate(logits))
    fused = StepUncertainty().fuse_steps([Estimate(z.clamp(-1, 1), z) for z in logits])
    assert torch.equal(fused > 0.5, vote > 0)


def test_efficient_attention_is_equation_3(monkeypatch):
    attention, x = EfficientAttention(32), sample_noise(2, 32, 3, 4, 5)
    query, key, value = attention.qkv(attention.norm(x)).view(2, 3, 4, 8, -1).unbind(1)
    context = key.softmax(-1) @ value.mT / math.sqrt(32)
    expected = x + attention.out((context.mT @ query.softmax(-2)).reshape(x.shape))
    assert torch.allclose(attention(x), expected, atol=1e-5)
    monkeypatch.setattr("zoo_core.networks.norms.CHUNK_SIZE", 7 * 32)
    with torch.no_grad():
        assert torch.allclose(attention(x), expected, atol=1e-5)


@pytest.mark.parametrize(("shift", "reach"), [(0, 6), (3, 3)])
def test_window_attention_stays_within_its_window(shift, reach):
    attention, x = WindowAttention(8, shift), sample_noise(1, 8, 8, 7, 9)
    changed = x.clone()
    changed[0, :, 0, 0, 0] += 3
    moved = (attention.attend(changed) != attention.attend(x)).any(1)[0]
    assert moved.sum() == moved[:reach, :reach, :reach].sum() == reach**3


@pytest.mark.parametrize(
    "variant",
    [
        {"diffusion": False},
        {"attention": "window"},
        {"widths": (4, 4, 4, 4, 4)},
        {"overview": True},
        {"overview": True, "diffusion": False},
    ],
)
def test_the_ablations_train_and_segment(variant):
    network = DiffBTS(Config(**{"widths": (4, 8, 8), "time_width": 8, **variant}))
    image, target = sample_noise(2, 4, 32, 32, 32), (sample_noise(2, 3, 32, 32, 32) > 0).float()
    network.training_pass(image, target)[0].sum().backward()
    assert all(parameter.grad is not None for parameter in network.parameters())
    result = network.segment(image[0, :, :27], DiffBTS.Settings(), Run(torch.Generator()))
    assert result.shape == (3, 27, 32, 32)


def test_later_steps_run_only_where_the_first_finds_tumour():
    checkpoint = untrained("diffbts", config={"widths": (4, 8), "head_bias": -20})
    passes = {}
    for fast in (True, False):
        model, calls = NetworkModel(checkpoint, "cpu", steps=3, sampler="ebg", fast=fast), []
        model.segmenter.denoiser.register_forward_hook(lambda *_, calls=calls: calls.append(1))
        model.segmenter.segment(sample_noise(4, 16, 16, 16), model.settings, Run(torch.Generator()))
        passes[fast] = len(calls)
    assert passes == {True: 1, False: 6}


@seeded
@given(st.integers(0, 1000), st.sampled_from([4, 64]))
def test_a_box_is_normalised_as_it_would_be_within_the_whole(seed, channels):
    block, moments = EfficientAttention(channels), {}
    whole = sample_noise(1, channels, 6, 6, 6, seed=seed) + torch.arange(6)
    for box in (slice(None), slice(3, None)):
        voxels = whole[..., box].flatten(2).mT
        scale, shift = block.get_norm_affine([voxels], moments)
        expected = block.norm(whole)[..., box].flatten(2).mT
        assert torch.allclose(voxels * scale + shift, expected, atol=1e-4)


@pytest.mark.parametrize("options", [{}, {"fast": False}, {"window": 56, "overlap": 0}])
def test_only_boxes_share_the_statistics_of_the_first_pass(options):
    checkpoint, shared = untrained("diffbts", config={"widths": (4, 8)}), []
    model = NetworkModel(checkpoint, steps=2, **options)

    def find_the_mark(_, inputs, logits):
        shared.append(bool(inputs[2]))
        return (inputs[0][0][:, :1] - 50).expand_as(logits)

    model.segmenter.denoiser.register_forward_hook(find_the_mark)
    image = sample_noise(4, 64, 56, 56)
    image[0, 20:30, 20:30, 20:30] = 100
    with torch.inference_mode():
        result = model.segmenter.segment(image, model.settings, Run(torch.Generator()))
    assert torch.equal(result[0] > 0.5, image[0] > 50)
    assert not any(shared) if options else shared == [True, True, False]


def test_an_aggregator_that_needs_fitting_is_rejected_as_step_fusion_at_load():
    with pytest.raises(ZooError, match=r"fusion=choquet .* must be fitted"):
        NetworkModel(untrained("diffbts", config={"widths": (4, 8)}), "cpu", fusion="choquet")
