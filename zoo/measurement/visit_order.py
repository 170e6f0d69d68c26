"""The chronological order of one patient's visits, inferred from their names."""

import calendar
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from zoo_core.errors import ZooError, some

# The orders of the year, the month and the day in a date.
FIELD_ORDERS = ("ymd", "dmy", "mdy")
MONTHS = {
    name.casefold(): month
    for month in range(1, 13)
    for name in (calendar.Month(month).name, calendar.Month(month).name[:3])
}
# Stages of treatment, in order. They precede every other name.
STAGE_PATTERNS = (
    r"screening",
    r"base(line)?|bl|initial|diagnosis|pre(op\w*|surg\w*|treat\w*|tx)?",
    r"intraop\w*",
    r"post(op\w*|surg\w*)",
)
UNIT_DAYS = {"d(ays?)?": 1, "w(ks?|eeks?)?": 7, "m(os?|onths?)?": 30.4, "y(rs?|ears?)?": 365}
# The numbers that may order visits. Any others could be an invalid or incomplete date.
LABELLED_NUMBER_PATTERN = r"(\d{1,5}( \d)?)?"  # visit 12, week-000-1, 1.5 years
BARE_NUMBER_PATTERN = r"\d{1,3}|(00|19|20)\d\d|[34]\d{4}"  # a count, a year or a serial date


@dataclass(frozen=True)
class VisitOrder:
    """The `indices` of the visits, earliest first, and the `dates` of all if they are certain."""

    indices: list[int]
    dates: list[datetime] | None


def infer_visit_order(names: Sequence[str]) -> VisitOrder:
    """Return the order on which every valid interpretation of `names` agrees.

    An interpretation parses all names as dates with one order of fields, or all as stages of
    treatment, durations and numbered visits.

    Raises:
        ZooError: If there is no interpretation, two disagree, or two visits tie.
    """
    labels = [re.sub(r"^ses(sion)?[\W_]+", "", name.casefold()) for name in names]
    date_lists = list(_iter_date_interpretations(labels))
    interpretations: list[Sequence[Any]] = [*date_lists]
    if ordinals := _parse_ordinals(labels):
        interpretations.append(ordinals)
    orders = {tuple(sorted(range(len(names)), key=keys.__getitem__)) for keys in interpretations}
    has_ties = any(len(set(keys)) < len(keys) for keys in interpretations)
    if len(orders) != 1 or has_ties:
        raise ZooError(
            f"The visit names {some(names)} do not determine an order. "
            "Name the visits by ISO dates, such as 2024-03-01."
        )
    are_dates_certain = bool(date_lists) and all(keys == date_lists[0] for keys in interpretations)
    return VisitOrder(list(orders.pop()), date_lists[0] if are_dates_certain else None)


def _iter_date_interpretations(labels: Sequence[str]) -> Iterator[list[datetime]]:
    """Yield the dates of `labels` for each of `FIELD_ORDERS` under which all are valid."""
    for field_order in FIELD_ORDERS:
        with suppress(ValueError, OverflowError):
            yield [_parse_date(label, field_order) for label in labels]


def _parse_date(label: str, field_order: str) -> datetime:
    """Parse a date and an optional time. Raise `ValueError` if `label` is not one.

    `field_order` is ignored if the date starts with a four-digit year or has a month name.
    """
    tokens = [
        token for token in re.findall(r"\d+|[^\W\d_]+", label) if token.isdigit() or token in MONTHS
    ]
    if tokens and tokens[0].isdigit() and len(tokens[0]) > 4:
        tokens[:1] = _split_compact_date(tokens[0], field_order)
    fields, time_tokens = tokens[:3], tokens[3:]
    if len(fields) < 2:
        raise ValueError(label)
    if len(fields[0]) == 4 and fields[0].isdigit():
        field_order = "ymd"
    elif fields[0] in MONTHS or fields[1] in MONTHS:
        field_order = "mdy" if fields[0] in MONTHS else "dmy"
    has_day = len(fields) == 3
    field_names = field_order if has_day else field_order.replace("d", "")
    values = dict(zip(field_names, fields, strict=True))
    if len(values["y"]) == 2 and has_day:
        year = datetime.strptime(values["y"], "%y").year
    elif re.fullmatch(r"(19|20)\d\d", values["y"]):
        year = int(values["y"])
    else:
        raise ValueError(label)
    date = datetime(year, MONTHS.get(values["m"]) or int(values["m"]), int(values.get("d", 1)))
    # An invalid time is another suffix, such as a series number.
    with suppress(ValueError):
        digits = "".join(token.zfill(2) for token in time_tokens).ljust(6, "0")
        hour, minute, second = (int(digits[start : start + 2]) for start in (0, 2, 4))
        if meridiem := re.search(r"\d ?([ap])\.?m\b", label):
            hour = hour % 12 + (12 if meridiem[1] == "p" else 0)
        return date.replace(hour=hour, minute=minute, second=second)
    return date


def _split_compact_date(digits: str, field_order: str) -> list[str]:
    """Split a date without separators into its fields, followed by any digits of a time."""
    if len(digits) % 2 == 1:  # A spreadsheet has dropped the leading zero.
        digits = f"0{digits}"
    if len(digits) == 6:
        return [digits[:2], digits[2:4], digits[4:]]
    # No month is 19 or 20, so a date cannot both start and end with a year.
    if digits[4:6] in ("19", "20") and field_order != "ymd":
        fields = [digits[:2], digits[2:4], digits[4:8]]
    else:
        fields = [digits[:4], digits[4:6], digits[6:8]]
    return [*fields, digits[8:]] if len(digits) > 8 else fields


def _parse_ordinals(labels: Sequence[str]) -> list[tuple[float, ...]] | None:
    """Return a sort key for each label, or None if some labels are not comparable.

    Within a stage, labels are comparable if all are durations or they differ only in numbers.
    """
    keys = []
    words_by_stage: dict[int, str] = {}
    for label in labels:
        words = "".join(re.findall(r"[^\W\d_]+", label))
        numbers = re.findall(r"\d+", label)
        pattern = LABELLED_NUMBER_PATTERN if words else BARE_NUMBER_PATTERN
        if words in MONTHS or not re.fullmatch(pattern, " ".join(numbers)):
            return None
        values: list[float] = [int(number) for number in numbers]
        stages = (i for i, pattern in enumerate(STAGE_PATTERNS) if re.fullmatch(pattern, words))
        stage = next(stages, len(STAGE_PATTERNS))
        for unit, days in UNIT_DAYS.items():
            if numbers and re.fullmatch(unit, words):
                duration, *suffix = re.findall(r"\d+(?:\.\d+)?", label.replace(",", "."))
                words, values = "days", [float(duration) * days, *map(float, suffix)]
                break
        if words_by_stage.setdefault(stage, words) != words:
            return None
        keys.append((stage, *values))
    return keys
