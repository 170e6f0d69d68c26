"""Classifying an image by its name as a sequence, a kind of mask, or an unused image."""

from functools import lru_cache
from typing import NamedTuple

from zoo.datasets.path_patterns import DEFACING_MASK
from zoo_core.cases.sequence_names import MASK, parse_sequence_name
from zoo_core.cases.word_matching import find_word

# The first match gives the role. An "unspecified_mask" may delineate the tumour or the brain.
_MASK_ROLES = {
    "other": rf"brain (?:parenchyma )?segmentation|{DEFACING_MASK}",
    "brain_mask": r"(?:brain|bet|brain ?extraction) ?mask|brain(?= on )",
    "mask": (
        r"segm?|segmentations?|gt|labels?|label ?map|truth|glistrboost|(?:o|xx) ot"
        r"|r?(?:tumou?r|lesion)(?: ?(?:mask|seg)|(?= on ))"
    ),
    "unspecified_mask": r"mask",
}
_OTHER_TISSUE = "something other than tumour"
_MASK_CONTENTS = {
    _OTHER_TISSUE: r"wm|gm|csf|aseg|aparc\w*|tissues?|ventricles?|head|skull(?! ?strip)",
    "one part of a tumour": (
        r"(?:non)?enhancing|cellular|core|o?edema|necro\w+|cavity|et|tc|n?cet|netc|snfh"
    ),
}
# What each processing word adds to a file's rank.
_RANK_OFFSETS = {
    r"manuallycorrected|manual(?:ly)? correct\w+": -2,
    r"to sri brain|brain$|(?:skull ?)?strip(?:ped)?|bet": -1,
    r"n4|bias|ants|(?:co)?reg|(?:co)?registered|resampled|norm|normali[sz]ed|rtumou?rseg": 1,
    r"automated|unstripped|orig|raw": 1,
}


class FileClassification(NamedTuple):
    """What a file name states about an image."""

    # A sequence, "mask", "brain_mask", "unspecified_mask", "other" (unused), or None (unknown).
    role: str | None
    rank: int = 0  # among files with one role, the lowest rank is selected
    variant: str = ""  # the processing words; files that share them form one set
    skip_reason: str | None = None  # set if the role is "other"
    prefix: str = ""  # the text before the words that state the role
    suffix: str = ""  # the text after them


@lru_cache(4096)
def classify_name(text: str, *, split_words: bool = True) -> FileClassification:
    """Classify `text`, a file name without its extension. See `parse_sequence_name`."""
    masks = {
        role: match for role, words in _MASK_ROLES.items() if (match := find_word(words, text))
    }
    roi = find_word("roi", text)
    name = parse_sequence_name(text, split_words=split_words and not (masks or roi))
    rank = name.rank
    if roi and not (masks or name.weighting or name.excluded):  # t2_roi is a cropped T2
        masks, rank = {"unspecified_mask": roi}, rank + 1

    role, skip_reason = next(iter(masks), name.sequence), None
    if name.excluded not in (None, MASK):
        skip_reason = f"it is {name.excluded}"
    elif role == "other":
        skip_reason = f"it is a mask of {_OTHER_TISSUE}"
    elif role in ("mask", "unspecified_mask") and (content := describe_mask_content(text)):
        skip_reason = f"it is a mask of {content}"
    if role is None and skip_reason is None:
        return FileClassification(None)

    processing = {words: match for words in _RANK_OFFSETS if (match := find_word(words, text))}
    prefixes = [name.prefix, *(text[: match.start()] for match in masks.values())]
    suffixes = [name.suffix, *(text[match.end() :] for match in masks.values())]
    return FileClassification(
        "other" if skip_reason else role,
        rank + sum(_RANK_OFFSETS[words] for words in processing),
        " ".join(match.group().lower() for match in processing.values()),
        skip_reason,
        min(prefixes, key=len),
        min(suffixes, key=len).strip(" _-."),
    )


def describe_mask_content(text: str) -> str | None:
    """Return what the mask name `text` states instead of the whole tumour, or None."""
    for content, words in _MASK_CONTENTS.items():
        # A word before a number starts a case ID, as in ET_01.
        if find_word(rf"(?:{words})(?! \d)", text):
            return content
    return None
