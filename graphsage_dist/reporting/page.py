"""Render the HTML pages from `templates/` and `static/`, and edit the data that they embed.

A page is one file, which includes plotly.js and makes no network request. `erase` edits stored pages in place, so node
ids and attribute values may appear only in these locations:

- a JSON data block, from which the page's script builds its plots and tables;
- the `<details>` element of a fraud alert, which `erase` removes as a whole;
- anywhere on the page of one node's drift or of `explain`, which `erase` deletes.
"""

import json
import re
from functools import cache
from importlib.resources import files
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup


def render_report_page(
    report_data: dict[str, Any], fraud_study: dict[str, Any] | None, drift_summary: dict[str, Any] | None
) -> str:
    """Return a run's report, with a section each for the content of fraud.json and of drift.json, if given."""
    return _render_template("report.html", report=report_data, study=fraud_study, drift=drift_summary)


def render_fraud_page(fraud_study: dict[str, Any]) -> str:
    """Return the page of a fraud study, from the content of its fraud.json."""
    return _render_template("fraud.html", study=fraud_study)


def render_explanation_page(title: str, study_name: str, note: str | None, explanations: list[dict[str, Any]]) -> str:
    """Return the page of `explain`. `explanations` are as in fraud.json."""
    return _render_template(
        "explanation.html", title=title, study_name=study_name, note=note, explanations=explanations
    )


def render_drift_page(drift_summary: dict[str, Any]) -> str:
    """Return the page of a drift study, from the content of its drift.json."""
    return _render_template("drift.html", drift=drift_summary)


def render_node_drift_page(node_drift: dict[str, Any]) -> str:
    """Return the page that compares one node's nearest neighbours at two dates."""
    return _render_template("node_drift.html", node=node_drift)


def read_script_data(html: str, name: str) -> Any:
    """Return the content of the JSON data block `name` in `html`, or None if there is no such block."""
    match = _find_data_block(html, name)
    if match is None:
        return None
    return json.loads(match["json"])


def replace_script_data(html: str, name: str, data: Any) -> str:
    """Return `html` with `data` as the content of its JSON data block `name`, which must exist."""
    match = _find_data_block(html, name)
    assert match
    return "".join([html[: match.start()], _render_data_block(name, data), html[match.end() :]])


def _find_data_block(html: str, name: str) -> re.Match[str] | None:
    return re.search(f'<script id="{name}-data" type="application/json">(?P<json>[^<]*)</script>', html)


def _render_data_block(name: str, data: Any) -> Markup:
    json_text = json.dumps(data).replace("<", "\\u003c")  # so that no string can close the element
    return Markup(f'<script id="{name}-data" type="application/json">{json_text}</script>')


def _render_template(template_name: str, **variables: Any) -> str:
    return _create_environment().get_template(template_name).render(variables)


@cache
def _create_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(
        read_plotly_js=_read_plotly_js,
        read_static_file=_read_static_file,
        render_data_block=_render_data_block,
    )
    environment.filters.update(
        format_count=_format_count,
        format_metric=_format_metric,
        format_fraction=_format_fraction,
        format_amount=_format_amount,
        format_time=_format_time,
        format_json=_format_json,
        group_ranks_by_ring=_group_ranks_by_ring,
    )
    return environment


def _read_plotly_js() -> Markup:
    from plotly.offline import get_plotlyjs  # not imported by commands that only edit pages

    return Markup(get_plotlyjs())


def _read_static_file(file_name: str) -> Markup:
    return Markup(files(__package__).joinpath("static", file_name).read_text("utf-8"))


def _format_count(count: float | None) -> str:
    """Return `count` with thousands separators. A median count may have a fractional part."""
    return "–" if count is None else f"{count:,}".removesuffix(".0")


def _format_metric(value: float | None) -> str:
    return "–" if value is None else f"{value:.3f}"


def _format_fraction(value: float | None) -> str:
    """Return `value` as a percentage with three significant digits, so that a very small one does not become 0."""
    return "–" if value is None else f"{100 * value:.3g}%"


def _format_amount(amount: float | None) -> str:
    """Return `amount` with two decimals, or with three significant digits if those would lose a small amount."""
    if amount is None:
        return "–"
    return f"{amount:.3g}" if abs(amount) < 1 and amount != round(amount, 2) else f"{amount:,.2f}"


def _format_time(iso_time: str | None) -> str:
    """Return a UTC time without its fractional seconds and offset, such as 2024-01-31 12:00:00."""
    return "–" if iso_time is None else f"{iso_time[:10]} {iso_time[11:19]}"


def _group_ranks_by_ring(explanations: list[dict[str, Any]]) -> list[tuple[int | None, list[int]]]:
    """Return each ring's id and the ranks of its explanations, by best rank. An unconnected alert has the id None."""
    groups: dict[int, tuple[int | None, list[int]]] = {}
    for rank, explanation in enumerate(explanations, 1):
        alert = explanation["alert"]
        ring_id = alert["ring_id"] if alert.get("ring_size", 1) > 1 else None
        groups.setdefault(ring_id or -rank, (ring_id, []))[1].append(rank)
    return list(groups.values())


def _format_json(value: Any) -> str:
    """Return `value` as JSON text. Unlike the result of the `tojson` filter, it is subject to autoescaping."""
    return json.dumps(value, ensure_ascii=False)
