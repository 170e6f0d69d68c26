from zoo_core.testing import check_aggregator, check_recipe, check_sampler, check_segmenter

SMALL_CONFIG = {"width": 8, "blocks": (1, 1)}


def test_segmenter_contract():
    check_segmenter("segresnet", config=SMALL_CONFIG)


def test_recipe_contract():
    check_recipe("segresnet", config=SMALL_CONFIG)


def test_sampler_contract():
    check_sampler("multistep")


def test_aggregator_contract():
    check_aggregator("trimmed-mean", trim=1)
