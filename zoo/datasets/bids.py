"""Classification of BIDS file names by entities and suffix: `sub-01_acq-flair_T2w` is a T2."""

import re

from zoo.datasets.file_roles import FileClassification, classify_name
from zoo_core.cases.sequence_names import parse_sequence_name
from zoo_core.cases.word_matching import find_word, is_word

_ENTITY = re.compile(r"_([a-z]{2,})-([a-zA-Z0-9+.-]+)(?=_)")
_NO_AGENT = r"none?|no|off|false|0"
_TUMOUR_LABEL = r"\w*(?:tumou?r|lesion|glioma|brats)\w*|l|wt"
_DERIVATIVE_ENTITIES = ("space", "desc", "res", "rec")


def classify_bids_name(text: str) -> FileClassification:
    """Classify `text`, the part of a BIDS file name after the subject and session entities."""
    entities = dict(_ENTITY.findall(text))
    suffix = _ENTITY.sub("", text).strip("_")
    if suffix in ("dseg", "mask", "roi", "probseg"):
        return _classify_mask(suffix, entities)
    part = entities.get("part", "mag")
    if part != "mag":
        return FileClassification("other", skip_reason=f"it is the {part} part of an image")

    image = classify_name(suffix, split_words=False)
    derivatives = [f"{key}-{entities[key]}" for key in _DERIVATIVE_ENTITIES if key in entities]
    role, rank = image.role, image.rank + len(derivatives)
    if "desc-brain" in derivatives:
        rank -= 2  # A skull-stripped image is preferred to the raw one.
    if _has_contrast(entities):
        if role == "t1":
            role = "t1ce"
        elif role in ("t2", "flair"):
            rank += 1
    variant = " ".join([*derivatives, image.variant]).strip()
    return image._replace(role=role, rank=rank, variant=variant)


def _has_contrast(entities: dict[str, str]) -> bool:
    """Return True if the `ce` or `acq` entity states a contrast agent."""
    if "ce" in entities:
        agent = entities["ce"]
        return not is_word(_NO_AGENT, agent) and parse_sequence_name(agent).contrast is not False
    # Datasets that predate the ce entity state the agent in acq.
    return parse_sequence_name(entities.get("acq", ""), split_words=False).contrast is True


def _classify_mask(suffix: str, entities: dict[str, str]) -> FileClassification:
    """Classify a file with a mask `suffix` by the structure that its `entities` name."""
    label = " ".join(entities.get(key, "") for key in ("label", "seg", "atlas", "desc")).strip()
    if suffix == "probseg":
        return FileClassification("other", skip_reason="it holds probabilities")
    if is_word("brain", label) and suffix == "mask":
        return FileClassification("brain_mask")
    mask = classify_name(f"{label} seg", split_words=False)
    if mask.role != "mask":
        return mask
    if find_word(_TUMOUR_LABEL, label):
        return FileClassification("mask", rank=mask.rank - (2 if suffix == "dseg" else 1))
    if {"label", "seg", "atlas"} & entities.keys():
        return FileClassification("other", skip_reason=f"it is a mask of {label}, not of tumour")
    return FileClassification("mask" if suffix == "dseg" else "unspecified_mask", rank=mask.rank)
