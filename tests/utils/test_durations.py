"""Adding a duration to a timestamp."""

from graphsage_dist.utils.time import add_duration, parse_iso_timestamp


def test_duration_in_months_adds_calendar_months():
    assert add_duration(parse_iso_timestamp("2024-01-31"), "1m", 2) == parse_iso_timestamp("2024-03-31")
    assert add_duration(parse_iso_timestamp("2024-03-01"), "12m", -1) == parse_iso_timestamp("2023-03-01")
