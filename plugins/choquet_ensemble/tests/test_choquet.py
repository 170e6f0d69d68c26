import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from zoo_choquet_ensemble.aggregator import Choquet, Measure
from zoo_choquet_ensemble.measure import choquet_integral, solve_sugeno_lambda
from zoo_choquet_ensemble.network import MemberConfig, ShuffleUNet
from zoo_choquet_ensemble.operations import channel_shuffle, related_pool, width_shuffle
from zoo_choquet_ensemble.recipes import PAPER, VARIANTS
from zoo_choquet_ensemble.shapley import SCHEMES, OverlapCounts, compute_shapley_values
from zoo_core.errors import ZooError

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)


def sample_noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def compute_measure(densities, chosen):
    sugeno_lambda = solve_sugeno_lambda(densities)
    if abs(sugeno_lambda) < 1e-6:
        return sum(densities[k] for k in chosen)
    return (math.prod(1 + sugeno_lambda * densities[k] for k in chosen) - 1) / sugeno_lambda


def integrate(values, densities):
    return choquet_integral(torch.tensor(values, dtype=torch.float64)[:, None], densities).item()


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_variant_has_the_papers_parameter_count(variant):
    with torch.device("meta"):
        network = ShuffleUNet(MemberConfig(**variant))
    assert sum(p.numel() for p in network.parameters()) == 19_167_819


def test_the_shuffles_and_the_pooling():
    skip, up = sample_noise(2, 1, 3, 4, 4, 6)
    mixed = channel_shuffle(skip, up)
    assert torch.equal(mixed[:, ::2], skip) and torch.equal(mixed[:, 1::2], up)
    first, second = width_shuffle(skip, up).chunk(2, 1)
    assert torch.equal(first[..., ::2], skip[..., ::2])
    assert torch.equal(first[..., 1::2], up[..., 1::2])
    assert torch.equal(first + second, skip + up)
    cell = 40 * skip[0, 1, 2:4, 0:2, 4:6].flatten()  # large enough to overflow a naive softmax
    assert torch.allclose(related_pool(40 * skip)[0, 1, 1, 0, 2], (cell * cell.softmax(0)).sum())


def test_the_papers_schedule():
    def rate(epoch):
        index, fraction = PAPER.get_stage_progress(epoch / 400)
        return PAPER.stages[index].optimizer, PAPER.stages[index].get_learning_rate(fraction)

    assert rate(99) == ("lookahead_radam", 1e-4)
    assert rate(175)[1] == pytest.approx(5e-5)
    assert rate(280.001) == ("adam", pytest.approx(5e-5))
    assert rate(300)[1] == pytest.approx(2.5e-5)


def test_the_worked_example():
    g = (0.2, 0.3, 0.1)
    assert solve_sugeno_lambda(g) == pytest.approx(3.109100, abs=1e-6)
    pairs = [integrate(x, g) for x in ([1, 1, 0], [1, 0, 1], [0, 1, 1])]
    assert pairs == pytest.approx([0.686546, 0.362182, 0.493273], abs=1e-6)
    assert integrate([0.9, 0.6, 0.2], g) == pytest.approx(0.534618, abs=1e-6)


@pytest.mark.parametrize(
    ("densities", "sugeno_lambda"),
    [
        ((0.011256, 0.011129, 0.0115, 0.010704, 0.009916, 0.009628), 112.405),
        ((0.036154, 0.038152, 0.03664, 0.039278, 0.038467, 0.039894), 15.7351),
        ((0.019697, 0.016595, 0.019509, 0.017495, 0.020848, 0.020227), 47.9485),
        ((0.026734, 0.026717, 0.026931, 0.026101, 0.025075, 0.024291), 29.5966),
        ((0.103931, 0.106726, 0.103906, 0.107952, 0.106737, 0.10801), 1.68428),
        ((0.051548, 0.047071, 0.051083, 0.048416, 0.05255, 0.051912), 9.53042),
        ((0.196238, 0.165327, 0.194358, 0.174298, 0.2077, 0.201511), -0.27666),
        ((0.206182, 0.20605, 0.2077, 0.201301, 0.193383, 0.187343), -0.37021),
        ((0.203742, 0.186044, 0.201904, 0.191362, 0.2077, 0.20518), -0.36183),
        ((0.048112, 0.049405, 0.0481, 0.049973, 0.049411, 0.05), 9.98697),
    ],
)
def test_lambda_for_the_papers_tables(densities, sugeno_lambda):
    assert solve_sugeno_lambda(densities) == pytest.approx(sugeno_lambda, rel=3e-5)


value = st.floats(0, 1) | st.sampled_from([0.0, 0.5, 1.0])


@seeded
@given(st.lists(st.tuples(value, st.floats(0.01, 0.95)), min_size=2, max_size=12), value)
def test_the_integral_is_the_sorted_sum_bounded_and_monotone(members, raised):
    x, g = map(list, zip(*members, strict=True))
    order = sorted(range(len(x)), key=lambda k: -x[k])
    gaps = -np.diff([*sorted(x, reverse=True), 0])
    expected = sum(gap * compute_measure(g, order[: rank + 1]) for rank, gap in enumerate(gaps))
    assert compute_measure(g, order) == pytest.approx(1, abs=1e-5)
    assert integrate(x, g) == pytest.approx(expected, abs=1e-5)
    assert integrate(x[::-1], g[::-1]) == pytest.approx(expected, abs=1e-5)  # ties, the other way
    assert min(x) <= integrate(x, g) <= max(x)
    assert integrate([max(x[0], raised), *x[1:]], g) >= integrate(x, g) - 1e-9


@pytest.mark.parametrize("scheme", SCHEMES)
def test_shapley_values_equal_the_enumeration(scheme):
    relevance, accuracy, *shared = np.random.default_rng(0).uniform(0.3, 0.9, (7, 5))
    shared = np.array(shared) + np.array(shared).T
    penalty = SCHEMES[scheme](accuracy[:, None], accuracy[None], accuracy) * shared
    expected = np.zeros(5)
    for order in itertools.permutations(range(5)):
        for place, k in enumerate(order):
            expected[k] += relevance[k] - (penalty[k, list(order[:place])].mean() if place else 0)
    assert compute_shapley_values(relevance, shared, accuracy, scheme) == pytest.approx(
        expected / 120
    )


def test_mutual_information_in_bits():
    masks = np.array([[1, 1, 0, 0], [1, 0, 1, 0], [0, 0, 0, 0], [0, 0, 1, 1]])
    information = OverlapCounts(masks @ masks.T, 4, np.zeros(3)).compute_mutual_information()
    assert information[0] == pytest.approx([1, 0, 0, 1])


def make_fit_examples(biases, spreads, count=6):
    for seed in range(count):
        field = sample_noise(3, 4000, seed=seed) - 1
        errors = (
            sample_noise(len(biases), 3, 4000, seed=100 + seed)
            * torch.tensor(spreads)[:, None, None]
        )
        yield (4 * (field + errors + torch.tensor(biases)[:, None, None])).sigmoid(), field > 0


def test_a_better_member_gets_a_larger_density():
    for measure in Choquet().fit(make_fit_examples([0, 0, 0], [0.1, 0.4, 1.0])).measures:
        assert measure.densities[0] > measure.densities[1] > measure.densities[2]


def test_cross_validation_offsets_under_or_over_segmentation():
    timid, eager = (Choquet().fit(make_fit_examples([bias] * 3, [0.4] * 3)) for bias in (-0.4, 0.4))
    assert all(sum(measure.densities) > 1.1 for measure in timid.measures)
    assert all(sum(measure.densities) < 0.9 for measure in eager.measures)


def test_the_papers_density_sums_are_a_preset():
    fitted = Choquet(density_sum="paper").fit(make_fit_examples([0] * 6, [0.3] * 6))
    assert [max(m.densities) for m in fitted.measures] == pytest.approx([0.05, 0.2077, 0.2077])


@pytest.mark.filterwarnings("ignore:No member has a positive")
@pytest.mark.parametrize("scheme", [*SCHEMES, "mean"])
@pytest.mark.parametrize("count", [1, 2, 12])
def test_identical_members_pass_through(scheme, count):
    examples = [
        (members.expand(count, -1, -1), reference)
        for members, reference in make_fit_examples([0], [0.5], 3)
    ]
    fused = Choquet(scheme=scheme).fit(examples)(examples[0][0])
    assert torch.allclose(fused, examples[0][0][0], atol=1e-6)


def test_a_region_that_no_case_has_gets_equal_densities():
    examples = list(make_fit_examples([0, 0], [0.2, 0.6]))
    for members, reference in examples:
        members[:, 2], reference[2] = 0, False
    with pytest.warns(UserWarning, match="positive Shapley value for et"):
        assert Choquet().fit(examples).measures[2].densities == (0.5, 0.5)


def test_a_member_with_a_negative_value_is_floored():
    examples = [
        (torch.cat([members, sample_noise(1, 3, 4000, seed=50).sigmoid()]), reference)
        for members, reference in make_fit_examples([0], [0.2], 1)
    ]
    twice = [(members[[0, 1, 1]], reference) for members, reference in examples]
    fitted = Choquet().fit(twice)
    assert min(fitted.measures[0].shapley) < 0 < min(fitted.measures[0].densities)
    assert torch.allclose(fitted(twice[0][0]), twice[0][0][0], atol=1e-4)


def test_invalid_options_and_unfitted_use_raise():
    with pytest.raises(ZooError, match="no case"):
        Choquet().fit([])
    with pytest.raises(ZooError, match="not fitted for 3"):
        Choquet(measures=(Measure(densities=(0.5, 0.5)),) * 3)(torch.zeros(3, 3, 5))
    with pytest.raises(ZooError, match="Did you mean 'log10'"):
        Choquet.parse({"scheme": "log100"})


def test_explain_writes_a_table_and_a_figure(tmp_path):
    fitted = Choquet().fit(make_fit_examples([0, 0], [0.2, 0.6]))
    table = fitted.explain(["a|b", "$\\c$"], tmp_path)
    assert f"1. a\\|b | {fitted.measures[0].shapley[0]:.4f} |" in table
    assert (tmp_path / "shapley.png").read_bytes().startswith(b"\x89PNG")
