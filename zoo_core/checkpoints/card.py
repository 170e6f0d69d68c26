"""The model card, generated from a checkpoint's config."""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from statistics import fmean
from typing import Protocol

from zoo_core.checkpoints.config import Config, Score, sanitize_text
from zoo_core.names import REGIONS, regions_shown

TITLES = {"flair": "FLAIR", "t1ce": "T1ce", "t2": "T2", "t1": "T1"}
ABSENT = "–"
RESEARCH = "For research only: this is no medical device, and every mask needs a person's review."
STRIPPED = "It expects skull-stripped, co-registered scans like those it was trained on."
FEW_CASES = (
    "Scores from a few validation cases say little about other scanners, about children, "
    "or about scans taken after treatment."
)
# The last character of each match is escaped: inline marks, the start of a list, a bare link.
MARKUP = re.compile(r"[\\`*_\[\]<>|#&~$@]|^[-+=]|^\d+[.)]|:(?=//)|\bwww\.")


class Described(Protocol):
    """As much of a checkpoint as its card tells of."""

    @property
    def config(self) -> Config: ...

    @property
    def members(self) -> Sequence[Described]: ...


def text(words: str) -> str:
    """Words that Markdown shows as they are, on one line."""
    return MARKUP.sub(lambda found: f"{found[0][:-1]}\\{found[0][-1]}", sanitize_text(words))


def license_id(words: str) -> str:
    """As the Hub spells its licences: "CC BY-NC 4.0" is cc-by-nc-4.0."""
    return "-".join(re.findall(r"[a-z0-9.+]+", words.lower())) or "other"


def render_model_card(checkpoint: Described) -> str:
    metadata = {
        "license": license_id(checkpoint.config.about.license),
        "library_name": "glioma-zoo",
        "pipeline_tag": "image-segmentation",
        "tags": ["medical", "mri", "brain-tumour", "brats"],
    }
    header = "\n".join(f"{key}: {json.dumps(value)}" for key, value in metadata.items())
    return "\n\n".join([f"---\n{header}\n---", *generate_card_paragraphs(checkpoint)]) + "\n"


def generate_card_paragraphs(checkpoint: Described) -> Iterator[str]:
    config, about = checkpoint.config, checkpoint.config.about
    yield f"# {text(config.name)}"
    if about.summary:
        yield text(about.summary)
    task = "Segments whole tumour (WT), tumour core (TC) and enhancing tumour (ET) in brain MRI."
    if about.outlines:
        task = f"Outlines {text(about.outlines)} in MRI of the head."
    count = "unknown" if about.imported else len(config.trained_on)
    yield f"{task} Training cases: {count}. Load it with glioma-zoo's `zoo.load`."
    yield "## Measured scores"
    yield from scores(config)
    yield "## How it was made"
    if about.imported:
        yield f"Trained elsewhere, by {text(about.imported)}, and brought in by `zoo import`."
    yield from making(checkpoint)
    if about.paper:
        yield "## The paper's claims, which are not about these weights"
        yield text(about.paper)
    yield "## Limits"
    yield " ".join([RESEARCH, FEW_CASES] if about.outlines else [RESEARCH, STRIPPED, FEW_CASES])
    yield "## Licence and data credit"
    yield f"Licence of the weights: {text(about.license)}."
    if about.credit:
        yield "\n".join(f"- {text(line)}" for line in about.credit)


def named(sequences: Collection[str]) -> str:
    return " + ".join(title for name, title in TITLES.items() if name in sequences)


def scores(config: Config) -> Iterator[str]:
    if not config.scores:
        yield "None for these weights and settings."
        return
    tumour = not config.about.outlines
    rows = [["Sequences", "Cases", *(["WT", "TC", "ET", "Mean Dice"] if tumour else ["Dice"])]]
    rows.append(["---"] * len(rows[0]))
    for score in sorted(config.scores, key=lambda score: -len(score.sequences)):
        dice = regional(score) if tumour else [score.dice.get("wt")]
        cells = [ABSENT if value is None else f"{value:.3f}" for value in dice]
        rows.append([named(score.sequences), str(score.cases), *cells])
    yield "\n".join(f"| {' | '.join(row)} |" for row in rows)
    notes = [
        "Dice is taken for each whole 3D case, then averaged.",
        "The validation cases also chose the checkpoint, so these scores are optimistic.",
    ]
    if config.ensemble and config.ensemble.fitted_on:
        notes.append("The aggregator was fitted on them too.")
    if tumour and any(ABSENT in row for row in rows):
        notes.append(
            "A region is reported only if the sequences show it: WT needs FLAIR or T2, and TC and "
            "ET need T1ce. The mean needs all three regions."
        )
    if (first := config.scores[0]).false_positive_ml is not None:
        notes.append(
            f"On {first.tumour_free_cases} tumour-free validation cases, the largest "
            f"false-positive volume is {first.false_positive_ml:.1f} mL."
        )
    yield " ".join(notes)


def regional(score: Score) -> list[float | None]:
    """Each region's Dice, and their mean. One over fewer regions would compare with no other."""
    shown = {r: score.dice[r] for r in regions_shown(score.sequences) if r in score.dice}
    whole = len(shown) == len(REGIONS)
    return [*map(shown.get, REGIONS), fmean(shown.values()) if whole else None]


def making(checkpoint: Described) -> Iterator[str]:
    config = checkpoint.config
    if ensemble := config.ensemble:
        fitted = (
            f", fitted on {len(ensemble.fitted_on)} held-out cases" if ensemble.fitted_on else ""
        )
        yield f"{len(ensemble.members)} members, merged by {text(ensemble.aggregator)}{fitted}."
        for name, member in zip(ensemble.directory_names, checkpoint.members, strict=True):
            yield f"**{text(name)}**"
            if name in ensemble.stand_ins:
                cases = ", or ".join(map(named, member.config.incomplete_subsets))
                yield f"A stand-in, which alone segments a case that has only {cases}."
            yield from making(member)
    for run in config.history:
        yield (
            f"{run.steps:,} updates on {run.cases} cases, in {run.minutes:.1f} minutes "
            f"on {text(run.hardware)}:"
        )
        yield f"    {sanitize_text(run.command)}"
