"""The chronological order of visit names."""

from datetime import date, datetime, timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from zoo import ZooError
from zoo.measurement.visit_order import infer_visit_order

UNAMBIGUOUS_FORMATS = ("%Y-%m-%d", "%Y%m%d", "ses-%Y%m%dT%H%M", "%d %B %Y", "%b %d, %Y", "%d-%b-%y")
AMBIGUOUS_FORMATS = (
    *("%d/%m/%Y", "%m/%d/%Y", "%d.%m.%y", "%m/%d/%y", "%y-%m-%d", "%-m/%-d/%Y %-H:%M"),
    *("%d%m%Y", "%m%d%Y", "%-d%m%Y", "%d%m%Y %H:%M", "%y%m%d", "%d%m%y", "%-m%d%y"),
)


def sort_names(names):
    return [names[index] for index in infer_visit_order(names).indices]


@pytest.mark.parametrize(
    "text",
    [
        "12/1/2020 0:00|3/4/2021 0:00",
        "12/1/2020 11:00 AM|12/1/2020 1:00 PM|3/4/2021 12:00 AM",
        "15122020|04032021",
        "15122020|4032021",
        "28112021 09:30|28112021 14:00|03012022 08:00",
        "20-11-20|21-03-21",
        "15-Nov-2020|04-Nov-2021",
        "15/12/2023|2024-01-02|01/02/2024",
        "12/15/23|1/2/24|2/1/24",
        "2024-01-02T08:00:00|2024-01-02T13:30:00|2024-02-01",
        "Nov-2023|Feb-2024|Apr-2024",
        "11/2023|02/2024",
        "2019|2021",
        "44180|44259",
        "000|001|100",
        "ses-baseline|ses-2|ses-10",
        "preop|post-op|followup_1|Follow-up_02",
        "BL|week6|3months|1year|14 months|1.5 years",
        "week-000-1|week-000-2|week-044",
    ],
)
def test_visits_are_sorted_chronologically(text):
    expected = text.split("|")
    assert sort_names(expected[::-1]) == sort_names(expected) == expected


@pytest.mark.parametrize(
    "text",
    [
        "20-11-15|21-03-04",
        "201115|210304",
        "01/02/2024|02/01/2024",
        "15/12/2020|12/25/2020",
        "15122020|31022021",
        "15/12|04/03",
        "scan_15_12|scan_04_03",
        "1220|0321",
        "relapse|radiotherapy",
        "a|b",
        "visit2|month6",
        "1|01",
        "2024-01-02|2024-01-02",
        f"1-{'9' * 30}-2020|1-1-2020",
    ],
)
def test_undetermined_order_raises_and_asks_for_iso_dates(text):
    with pytest.raises(ZooError, match="ISO dates"):
        infer_visit_order(text.split("|"))


@given(
    st.lists(st.dates(date(1995, 1, 1), date(2035, 1, 1)), min_size=2, max_size=5, unique=True),
    st.sampled_from([*UNAMBIGUOUS_FORMATS, *AMBIGUOUS_FORMATS]),
    st.integers(0, 1439),
)
@settings(max_examples=400, derandomize=True)
def test_dates_give_the_true_order_or_none(dates, date_format, minutes):
    times = [datetime.fromordinal(day.toordinal()) + timedelta(minutes=minutes) for day in dates]
    try:
        order = infer_visit_order([time.strftime(date_format) for time in times])
    except ZooError:
        assert date_format in AMBIGUOUS_FORMATS
        return
    assert [dates[index] for index in order.indices] == sorted(dates)
    assert order.dates is None or [time.date() for time in order.dates] == dates
