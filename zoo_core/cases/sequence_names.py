"""The vocabulary of MRI sequence names, shared by every format. Patterns use `word_matching`."""

import re
from functools import lru_cache
from typing import NamedTuple

from zoo_core.cases.word_matching import compile_word_pattern, find_word

PLANE = r"axial|ax|tra|sagittal|sag|coronal|cor|2d|3d"
PROCESSING = (
    r"n4|bias|ants|(?:co)?reg|(?:co)?registered|resampled|norm|normali[sz]ed|orig|raw"
    r"|(?:un|skull ?)?strip(?:ped)?|bet"
)
_ACQUISITION = rf"{PLANE}|[tf]?se|mpr|fs|fat ?sat|ffe|iso|thin|weighted|wi?|dixon|water|in ?phase"

_T1_WITH_CONTRAST = r"t1(?:wi?)?(?:ce|c|gd|gado?|km|post|contrast)|(?:c|ce|gd)t1(?:wi?)?"
# The first match decides, so T1_FLAIR is a T1 and T2_FLAIR is a FLAIR.
_WEIGHTINGS = {
    "t1": rf"{_T1_WITH_CONTRAST}|t1|t1wi?|t1n|t1pre|mprage",
    "flair": r"flair(?:\d\w*)?|fla|t2f|t2w?flair|fl$|fl (?:to|ants|reg)|da fl|dark ?fluid",
    "t2": r"t2|t2wi?",
}
# Pulse sequences that imply T1 weighting in a name that states no weighting.
_T1_PULSE_SEQUENCES = r"(?:3d|f|fmp)?spgr|bravo|(?:mp )?rage|tfl|tfe|vibe"
_REGISTRATION_TARGET = r"(?:to|in|on|onto|reg) (?:t1|t2|flair)[a-z]*"

_AGENT = (
    r"ce|gd|gado?|gadolini(?:um|o)|gadovist|dotarem|contrast[eo]?|kontrast\w*|mdc|enhanced"
    r"|增强|增強|造影|조영|контраст\w*"
)
_WITH_AGENT = rf"(?:post ?)?(?:{_AGENT})|\+ ?c|post(?= (?:{PLANE}) )"
# Ahead of the weighting, these abbreviations may be part of a case ID.
_AGENT_ABBREVIATION = r"c|km|cont|inj|inject\w+"
_WITHOUT_AGENT = (
    r"(?:pre|non?|un|wo|w o|without|sans|avant|sin|sem|senza|ohne|vor|zonder|без) ?"
    rf"(?:{_AGENT}|{_AGENT_ABBREVIATION})|非增强"
)
# "C-", "Gd-", "-C" and "s/c", after the weighting.
_WITHOUT_AGENT_SYMBOL = r"(?<!\+)(?<!\+\s)c-(?![^\W_])|(?:^|gd|km)-$|(?<=[\s_])-c|s[/_]c"
_WITH_AND_WITHOUT_AGENT = r"pre ?(?:and )?post|w(?:ith)? (?:and )?(?:wo|without)|wo w"
_NATIVE = r"nativ[eo]?|natif|plain|平扫|平掃|単純"
# "pre" and "post" refer to the contrast agent only if they qualify no other noun, as they do in
# "post biopsy". They may precede the end of the name, a number or a technical term.
_TECHNICAL_TERM = "|".join([_ACQUISITION, PROCESSING, _T1_PULSE_SEQUENCES, *_WEIGHTINGS.values()])
_UNQUALIFIED = rf"(?=a? ?$| (?!op)[a-z]*\d| (?:{_TECHNICAL_TERM}|brain|mni|eq|to)(?![a-z]))"

MASK = "a mask"
# Images that are none of the four sequences, whatever weighting their names also state.
_EXCLUSIONS = {
    "a diffusion image": r"dwi|dti|e?adc|diffusion|diff(?! ?$)|tracew?|tensor",
    "a perfusion or functional image": (
        r"dsc|dce|(?:pc?)?asl|perf|perfusion|pwi|[ns]?r?cb[vf]|fmri|bold"
    ),
    "a susceptibility or phase image": (
        r"swi|swan|t2 ?starw?|t2\*w?|t2w? ?(?:ffe|gre|ha?emo)|pha?$|(?<![\W_]in[\W_])phase$"
    ),
    "an angiogram": r"tof|mr[av]$|angio(?:gra\w+)?|venogra\w+",
    "a parameter map": r"(?:t[12]|field) ?map",
    "a localiser": r"locali[sz]er|scout|loc$|survey|3 ?plane|calibration",
    "a subtraction": (
        r"subtract\w*|minus|sub$|diff$|difference|dt1|t1(?:ce|c|gd|post) t1(?:n|w|pre)?$"
    ),
    "an intensity projection": r"m(?:in)?ip",
    "a spine image": r"[ctl]?spine|cervical|thoracic|lumbar",
    "a STIR image": r"stir",
    "a double inversion recovery image": r"(?:t2|3d) dir",
    "a Dixon fat image": r"m?dixon(?: [^\W_]+)* (?:f|fat)$|^fat(?=:)",
    "an opposed-phase image": r"m?dixon(?: [^\W_]+)* opp|out ?phase",
    MASK: r"(?:brain|tumou?r|lesion)? ?(?:mask|segm?)|segmentations?|labels?|gt|truth",
}

# Scanners concatenate these with a weighting, as in T1AXgado, or Philips' sT2 and VsT1W.
_AFFIX = rf"{PLANE}|[tf]?se|mpr|fs|ffe|gado?|gd|pre|post|stryker|wi?|c"
_CONCATENATED = re.compile(
    rf"(?:(?P<prefix>{_AFFIX}|\b(?-i:V?s(?=T)))|(?=t[12](?:{_AFFIX})|flair))"
    rf"(?P<weighting>t[12](?!\d(?!d))|flair(?!s\b))(?P<suffixes>(?:{_AFFIX})*)",
    re.IGNORECASE,
)


class SequenceName(NamedTuple):
    """What a name states about an image. The voxels may still contradict it."""

    weighting: str | None = None  # "t1", "t2" or "flair"
    contrast: bool | None = None  # None if the name states neither, or both
    excluded: str | None = None  # what the image is instead, such as "a diffusion image"
    sequence: str | None = None  # one of SEQUENCES; a T1 with unstated contrast is "t1"
    rank: int = 0  # 0 for a plain name; higher for a concatenated, implied or registered one
    prefix: str = ""  # the text before the recognised words
    suffix: str = ""  # the text after them


@lru_cache(4096)
def parse_sequence_name(text: str, *, split_words: bool = True) -> SequenceName:
    """Parse a file name, CSV heading, channel name or series description.

    Args:
        text: The name, without a file extension.
        split_words: Whether to split a name such as T1AXgado if no whole word is recognised.
    """
    name = _parse_words(text)
    target = find_word(_REGISTRATION_TARGET, text)
    if target and not name.excluded:
        moving_image = _parse_words(text[: target.start()])
        if moving_image.sequence and moving_image.rank == 0:
            return moving_image._replace(rank=1)
    if split_words and not (name.weighting or name.excluded):
        name = _parse_words(_split_concatenated_words(text))
        return name._replace(rank=name.rank + 1)
    return name


def is_sequence_name(text: str) -> bool:
    """Return True if `text` names a sequence and has no unknown word: T1_gad, but not T1_date."""
    known_words = [_WITHOUT_AGENT, _WITH_AGENT, _AGENT_ABBREVIATION, _NATIVE, "pre|post|with"]
    known_words += [*_WEIGHTINGS.values(), _T1_PULSE_SEQUENCES, _ACQUISITION]
    pattern = compile_word_pattern("|".join(known_words))
    remainder = pattern.sub("", _split_concatenated_words(pattern.sub("", text)))
    return bool(parse_sequence_name(text).sequence) and not any(map(str.isalnum, remainder))


def _split_concatenated_words(text: str) -> str:
    def separate_words(match: re.Match[str]) -> str:
        suffixes = re.findall(_AFFIX, match["suffixes"], re.IGNORECASE)
        return f"_{'_'.join(filter(None, [match['prefix'], match['weighting'], *suffixes]))}_"

    return _CONCATENATED.sub(separate_words, text)


def _find_matches(patterns: dict[str, str], text: str) -> dict[str, re.Match[str]]:
    return {key: match for key, pattern in patterns.items() if (match := find_word(pattern, text))}


def _parse_words(text: str) -> SequenceName:
    """Parse `text` by its whole words only. A name with both T1 and T2 has no weighting."""
    exclusions = _find_matches(_EXCLUSIONS, text)
    stated = _find_matches(_WEIGHTINGS, text)
    weightings = stated or _find_matches({"t1": _T1_PULSE_SEQUENCES}, text)
    weighting = None if {"t1", "t2"} <= weightings.keys() else next(iter(weightings), None)
    has_both_contrasts = find_word(_WITH_AND_WITHOUT_AGENT, text)
    weighting_end = weightings[weighting].end() if weighting else 0
    contrast = None if has_both_contrasts else _parse_contrast(text, text[weighting_end:])

    sequence = weighting
    if exclusions or (weighting == "t1" and has_both_contrasts):
        sequence = None
    elif weighting == "t1" and contrast:
        sequence = "t1ce"

    matches = [*exclusions.values(), *(stated if exclusions else weightings).values()]
    contrast_patterns = (_WITHOUT_AGENT, _NATIVE, _WITH_AGENT)
    matches += filter(None, (find_word(pattern, text) for pattern in contrast_patterns))
    return SequenceName(
        weighting,
        contrast,
        excluded=next(iter(exclusions), None),
        sequence=sequence,
        rank=int(not stated and bool(weightings)),
        prefix=text[: min((match.start() for match in matches), default=len(text))],
        suffix=text[max((match.end() for match in matches), default=0) :],
    )


def _parse_contrast(text: str, after_weighting: str) -> bool | None:
    """Apply the contrast rules, most specific first. A leading "post" usually names a visit."""
    rules = (
        (_WITHOUT_AGENT_SYMBOL, after_weighting, False),
        (_T1_WITH_CONTRAST, text, True),
        (_WITHOUT_AGENT, text, False),
        (_WITH_AGENT, text, True),
        (f"{_NATIVE}|t1n|t1pre", text, False),
        (_AGENT_ABBREVIATION, after_weighting, True),
        (f"post{_UNQUALIFIED}", after_weighting, True),
        (f"pre{_UNQUALIFIED}", after_weighting, False),
    )
    return next((contrast for pattern, part, contrast in rules if find_word(pattern, part)), None)
