"""Record a table's settings with its load (one ingested file), and reuse them for later files with similar columns.

An update table is a file of transaction ids and new property values, without source and target columns.
"""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Sequence
from dataclasses import asdict, fields, replace
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any, NamedTuple

from graphsage_dist.errors import InputError
from graphsage_dist.graph.columns import EDGE_TYPE_COLUMNS, TRANSACTION_ID_COLUMN, normalize_name
from graphsage_dist.source import LoadHistory
from graphsage_dist.utils.logging import log

from .discovery import InputFile, list_input_files
from .edge_table import NULLABLE_ROLES, EdgeTable
from .formats.files import open_table_files
from .formats.header import normalize_header_name
from .formats.rows import TableFile
from .options import InheritedName, TableOptions
from .reader import TableReader

if TYPE_CHECKING:
    from .table import Table

EDGE_TYPE_SETTINGS = ("source_type", "target_type", "relationship")
REUSED_SETTINGS = ("encoding", "sheet", "header", "decimal", "day_first", *EDGE_TYPE_SETTINGS)
# Dropping one of these columns changes how rows are read, so only a load that reuses the settings inherits the drop.
OPTIONAL_ROLES = [normalize_name(name) for name in (*EDGE_TYPE_COLUMNS, TRANSACTION_ID_COLUMN)]
MIN_HEADER_SIMILARITY = 0.5  # exclusive

RecordedSettings = dict[str, Any]  # the result of `describe_settings`


class MatchScore(NamedTuple):
    """How well an earlier load matches a file. Scores compare in field order, and higher is better."""

    header_similarity: float  # the Jaccard index of the two sets of column names, ignoring case
    has_same_config_key: bool
    has_same_name_pattern: bool


class Candidate(NamedTuple):
    """An earlier load whose settings can read an input file."""

    table: Any  # the `Edges` or `Table`, with the earlier load's settings merged in
    recorded: RecordedSettings
    score: MatchScore
    earlier_file_name: str
    input_file: InputFile
    is_update_table: bool  # whether these settings read `input_file` as an update table


class InheritedTable[Settings](NamedTuple):
    table: Settings
    rejects_path: str | None = None  # the `data.rejects` of the load that the settings came from


def describe_settings(
    config_key: str, table: EdgeTable, reader: TableReader, rejects_path: str | None
) -> RecordedSettings:
    """Return the JSON that the ledger stores for one file. `config_key` is `data` or `data.tables.NAME`."""
    if rejects_path:
        rejects_path = str(Path(rejects_path).expanduser().absolute())
    return {
        "key": config_key,
        "file_columns": reader.table_file.column_names,
        "endpoint_columns": reader.get_column_names("source", "target"),
        "columns": asdict(table.columns),
        "drop": list(table.drop),
        "rejects": rejects_path,
        **{name: getattr(table, name) for name in REUSED_SETTINGS},
    }


def apply_history[TableSource: Table](
    source: TableSource, history: LoadHistory, given_keys: Collection[str], reuse_settings: bool
) -> TableSource:
    """Return a copy of `source` with the dropped columns in `history`, and its other settings if `reuse_settings`.

    `given_keys` are the dotted keys that the user set. Each keeps its value, even if that is the default.
    """
    tables = {}
    rejects_paths = []
    for name, table in source.tables.items():
        inherited = _inherit_settings(table, f"data.tables.{name}", history, given_keys, reuse_settings, source.rejects)
        tables[name] = inherited.table
        rejects_paths.append(inherited.rejects_path)
    node_tables = {
        name: _extend_drop(table, f"data.node_tables.{name}", history.dropped_attributes, table_files=[])
        for name, table in source.node_tables.items()
    }
    main = _inherit_settings(source, "data", history, given_keys, reuse_settings, source.rejects)
    rejects_paths.append(main.rejects_path)

    rejects_path = source.rejects
    if rejects_path is None and "data.rejects" not in given_keys:
        rejects_path = next((path for path in rejects_paths if path), None)
    return replace(main.table, tables=tables, node_tables=node_tables, rejects=rejects_path)


def _inherit_settings[Settings: EdgeTable](
    table: Settings,
    config_key: str,
    history: LoadHistory,
    given_keys: Collection[str],
    reuse_settings: bool,
    excluded_path: str | None,
) -> InheritedTable[Settings]:
    """Apply `history` to one edge table. `excluded_path` is the rejects file, which is not an input."""
    if not table.path or not (history.settings or history.dropped_columns):
        return InheritedTable(table)
    input_files = list_input_files(f"{config_key}.path", str(table.path), excluded_path)
    candidate = None
    if reuse_settings:
        candidate = _select_table_candidate(table, config_key, input_files, history, given_keys)

    dropped_names = list(history.dropped_columns)
    sample_file = input_files[-1]
    rejects_path = None
    if candidate:
        _log_reused_settings(table, candidate.table, config_key, candidate.earlier_file_name)
        table = candidate.table
        dropped_names += [name for name in candidate.recorded["drop"] if normalize_name(name) in OPTIONAL_ROLES]
        sample_file = candidate.input_file
        rejects_path = candidate.recorded["rejects"]

    table_files = open_table_files(sample_file, table, config_key, table.expected_names)
    _check_update_tables(table, config_key, table_files, history)
    return InheritedTable(_extend_drop(table, config_key, dropped_names, table_files), rejects_path)


def _extend_drop[Settings: TableOptions](
    table: Settings, config_key: str, dropped_names: Sequence[str], table_files: Sequence[TableFile]
) -> Settings:
    """Add the `dropped_names` of earlier loads to `table.drop`, except for those in `table.keep`.

    Log the added names that occur in `table_files`, because the user did not ask to drop them this time.
    """
    kept_names = set(map(normalize_header_name, table.keep))
    inherited_names = []
    logged_names = []
    for name in dict.fromkeys(dropped_names):
        if normalize_header_name(name) in kept_names:
            continue
        inherited_names.append(InheritedName(name))
        if name not in table.drop and any(table_file.has_column(name) for table_file in table_files):
            logged_names.append(name)
    if logged_names:
        message = "  leaving out %s, as an earlier load did. %s.keep stores a column again."
        log.info(message, ", ".join(logged_names), config_key)
    explicit_names = [name for name in table.drop if name not in inherited_names]
    return replace(table, drop=(*inherited_names, *explicit_names))


def _select_table_candidate(
    table: EdgeTable,
    config_key: str,
    input_files: Sequence[InputFile],
    history: LoadHistory,
    given_keys: Collection[str],
) -> Candidate | None:
    """Return the best candidate for the last matched input file, skipping update tables unless only those match."""
    selected = None
    for input_file in reversed(input_files):
        candidates = _list_candidates(table, config_key, input_file, history, given_keys)
        if not candidates:
            continue
        # The history is ordered newest first, so the latest load wins a tie.
        selected = max(candidates, key=lambda candidate: candidate.score)
        if not selected.is_update_table:
            _check_ties(selected, candidates, config_key)
            break
    return selected


def _list_candidates(
    table: EdgeTable, config_key: str, input_file: InputFile, history: LoadHistory, given_keys: Collection[str]
) -> list[Candidate]:
    """Return the earlier loads that resemble `input_file` and whose settings can read it, newest first."""
    candidates = []
    seen_identities = set()
    for file_name, recorded in history.settings:
        # Weekly files share their settings and name pattern, so the input is opened only once for all of them.
        name_pattern = _get_name_pattern(file_name)
        identity = (json.dumps(recorded), name_pattern)
        if identity in seen_identities:
            continue
        seen_identities.add(identity)

        merged = _merge_settings(table, config_key, recorded, given_keys)
        try:
            table_file = open_table_files(input_file, merged, config_key, merged.expected_names)[0]
        except InputError:  # such as with another table's encoding or sheet
            continue

        similarity = _compute_header_similarity(table_file.column_names, recorded["file_columns"])
        is_update_table = merged.is_update_table(table_file)
        is_similar = similarity > MIN_HEADER_SIMILARITY or _has_recorded_endpoints(table_file, recorded)
        is_matching_edge_table = (
            is_similar and merged.is_compatible(table_file) and _has_same_table_type(table_file, recorded)
        )
        if is_update_table or is_matching_edge_table:
            score = MatchScore(
                header_similarity=similarity,
                has_same_config_key=recorded["key"] == config_key,
                has_same_name_pattern=name_pattern == _get_name_pattern(input_file.name),
            )
            candidates.append(Candidate(merged, recorded, score, file_name, input_file, is_update_table))
    return candidates


def _check_ties(best: Candidate, candidates: Sequence[Candidate], config_key: str) -> None:
    """Raise `InputError` if a candidate with the same score as `best` would give the rows another edge type."""
    for other in candidates:
        if other.score != best.score:
            continue
        differing_keys = []
        for name in EDGE_TYPE_SETTINGS:
            if getattr(other.table, name) != getattr(best.table, name):
                differing_keys.append(f"{config_key}.{name}")
        if differing_keys:
            raise InputError(
                f"{best.input_file} has the columns of both {best.earlier_file_name} and {other.earlier_file_name}, "
                f"which were loaded with different settings. Give {' and '.join(differing_keys)}."
            )


def _merge_settings(
    table: EdgeTable, config_key: str, recorded: RecordedSettings, given_keys: Collection[str]
) -> EdgeTable:
    """Return `table` with the `recorded` value for each setting that the user did not set."""
    column_values = _select_unset_values(table.columns, f"{config_key}.columns", recorded["columns"], given_keys)
    reused_values = {name: recorded[name] for name in REUSED_SETTINGS}
    table_values = _select_unset_values(table, config_key, reused_values, given_keys)
    return replace(table, columns=replace(table.columns, **column_values), **table_values)


def _select_unset_values(
    section: Any, prefix: str, values: dict[str, Any], given_keys: Collection[str]
) -> dict[str, Any]:
    """Return the `values` for the fields of the dataclass `section` that have their default and were not given."""
    selected_values = {}
    for field in fields(section):
        is_unset = getattr(section, field.name) == field.default and f"{prefix}.{field.name}" not in given_keys
        if is_unset and field.name in values:
            selected_values[field.name] = values[field.name]
    return selected_values


def _compute_header_similarity(column_names: Sequence[str], earlier_column_names: Sequence[str]) -> float:
    names = {name.casefold() for name in column_names}
    earlier_names = {name.casefold() for name in earlier_column_names}
    return len(names & earlier_names) / len(names | earlier_names)


def _has_recorded_endpoints(table_file: TableFile, recorded: RecordedSettings) -> bool:
    endpoint_columns = recorded["endpoint_columns"]
    return bool(endpoint_columns) and all(map(table_file.has_column, endpoint_columns))


def _has_same_table_type(table_file: TableFile, recorded: RecordedSettings) -> bool:
    """Return False if the earlier load was an update table, or lacked an amount or time column that the file has."""
    if not recorded["endpoint_columns"]:
        return False
    earlier_names = {name.casefold() for name in recorded["file_columns"]}
    for role in NULLABLE_ROLES:
        was_absent = recorded["columns"][role] is None and role not in earlier_names
        if was_absent and table_file.has_column(role):
            return False
    return True


def _get_name_pattern(file_name: str) -> str:
    """Return the base name without digits, so that week-9.csv and week-10.csv have the same pattern."""
    return re.sub(r"\d+", "", PurePosixPath(file_name).name)


def _log_reused_settings(table: EdgeTable, inherited: EdgeTable, config_key: str, earlier_file_name: str) -> None:
    overrides = []
    for name in REUSED_SETTINGS:
        if getattr(inherited, name) != getattr(table, name):
            overrides.append(f"{config_key}.{name}={getattr(inherited, name)}")
    for role, expression in asdict(inherited.columns).items():
        if expression != getattr(table.columns, role):
            overrides.append(f"{config_key}.columns.{role}={expression}")
    if overrides:
        log.info("  reusing the settings of %s: %s", earlier_file_name, " ".join(overrides))


def _check_update_tables(
    table: EdgeTable, config_key: str, table_files: Sequence[TableFile], history: LoadHistory
) -> None:
    """Raise `InputError` if a file is classified as an update table only because its source column is not mapped."""
    for table_file in filter(table.is_update_table, table_files):
        for file_name, recorded in history.settings:
            if _has_recorded_endpoints(table_file, recorded):
                raise InputError(
                    f"{table_file.location} has no column {table.columns.source!r}, but has the columns of "
                    f"{file_name}. Map them with {config_key}.columns.source={recorded['columns']['source']} and so on."
                )
