import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from zoo_core.networks.tiling import Tiling, arrange, tiled

spans = st.builds(
    lambda start, size: slice(start, start + size), st.integers(0, 99), st.integers(1, 50)
)


@given(st.tuples(*[st.integers(1, 45)] * 3), st.sampled_from([None, 16]), st.floats(0, 0.75))
def test_tiled_identity_function_returns_the_image(shape, window, overlap):
    image = torch.rand(4, *shape)

    def select_three_channels(batch):
        assert all(size % 8 == 0 for size in batch.shape[2:])
        return batch[:, :3]

    output = tiled(select_three_channels, image, Tiling(window=window, overlap=overlap), 8)
    assert torch.allclose(output, image[:3], atol=1e-6)


@given(st.lists(st.tuples(spans, spans, spans), max_size=8))
def test_arranged_boxes_are_disjoint_and_cover_the_input_boxes(boxes):
    coverage = np.zeros((150, 150, 150), np.uint8)
    for box in arrange(boxes, coverage.shape, 8, 24):
        coverage[box] += 1
    assert coverage.max() <= 1
    assert all(coverage[box].all() for box in boxes)


def test_tiling_ignores_the_stored_coarse_key():
    assert Tiling.parse({"coarse": True, "window": 32}) == Tiling(window=32)
    assert "coarse" not in Tiling().model_dump()
