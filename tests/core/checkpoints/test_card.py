"""The task, scores and licence on a model card."""

from dataclasses import replace
from itertools import combinations

from huggingface_hub import ModelCard

from zoo_core.checkpoints.card import render_model_card
from zoo_core.checkpoints.config import Score
from zoo_core.names import SEQUENCES, regions_shown


def render_card(checkpoint, **changes):
    return render_model_card(replace(checkpoint, config=checkpoint.config.changed(changes)))


def test_score_table_has_a_row_per_sequence_subset(network):
    dice = {"wt": 0.9, "tc": 0.8, "et": 0.4}
    scores = [
        Score(sequences=subset, cases=7, dice={region: dice[region] for region in regions})
        for size in (1, 2, 3, 4)
        for subset in combinations(SEQUENCES, size)
        if (regions := regions_shown(subset))
    ]
    card = render_card(network, scores=scores, about={"license": "cc-by-nc-sa-4.0"})
    rows = [line for line in card.splitlines() if "| 7 |" in line]
    assert len({row.split("|")[1] for row in rows}) == 14
    assert rows[0] == "| FLAIR + T1ce + T2 + T1 | 7 | 0.900 | 0.800 | 0.400 | 0.700 |"
    assert "| FLAIR + T1ce | 7 | 0.900 | 0.800 | 0.400 | 0.700 |" in rows
    assert "| T2 | 7 | 0.900 | – | – | – |" in rows
    assert "| T1ce + T1 | 7 | – | 0.800 | 0.400 | – |" in rows
    assert "skull-stripped" in card
    metadata = ModelCard(card).data
    assert metadata.license == "cc-by-nc-sa-4.0"
    results = {result.metric_name: result.metric_value for result in metadata.eval_results}
    assert results == {"WT": 0.9, "TC": 0.8, "ET": 0.4, "Mean Dice": 0.7}


def test_non_tumour_model_card_omits_tumour_regions(network):
    scores = [Score(sequences=["t1"], cases=3, dice={"wt": 0.98})]
    card = render_card(network, scores=scores, about={"outlines": "the brain"})
    assert "segments the brain" in card
    assert "| Sequences | Cases | Dice |" in card and "| T1 | 3 | 0.980 |" in card
    assert "WT" not in card and "skull-stripped" not in card
