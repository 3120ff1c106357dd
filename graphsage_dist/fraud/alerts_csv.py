"""Write a study's top alerts as CSV."""

from pathlib import Path

import pyarrow as pa

from graphsage_dist.utils.output import write_csv

MAX_CSV_ALERTS = 1000


def write_alerts_csv(alerts: pa.Table, path: Path) -> None:
    """Write the first `MAX_CSV_ALERTS` rows of `alerts`, which are sorted by score, with their ranks."""
    rows = []
    for rank, alert in enumerate(alerts[:MAX_CSV_ALERTS].to_pylist(), 1):
        cells = [value.isoformat() if hasattr(value, "isoformat") else value for value in alert.values()]
        rows.append([rank, *cells])
    with path.open("w", encoding="utf-8", newline="") as file:
        write_csv(file, ["rank", *alerts.schema.names], rows)
