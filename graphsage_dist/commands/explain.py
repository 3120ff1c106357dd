"""The `explain` command: explain the live fraud model's score of one account or payment."""

from os import PathLike
from pathlib import Path
from typing import Any

from graphsage_dist.config import Config
from graphsage_dist.errors import InputError
from graphsage_dist.fraud.live_model import download_live_study
from graphsage_dist.reporting.page import render_explanation_page
from graphsage_dist.utils.cache_keys import compute_cache_key
from graphsage_dist.utils.files import atomic_write
from graphsage_dist.utils.packages import require_extra
from graphsage_dist.utils.time import parse_iso_timestamp
from graphsage_dist.utils.versioned_json import read_json
from graphsage_dist.workspace.layout import Workspace
from graphsage_dist.workspace.record_files import FRAUD_RECORD_FILE

# In the snapshot's directory. `erase` deletes views/ whenever the snapshot has the erased node.
PAGE_DIRECTORY = "views/explanations"
EARLY_PAYMENT_NOTE = (
    "The payment precedes the test period, so the model may have been trained on it, "
    "and its money-flow features and embeddings include later payments."
)


def explain(
    config: Config, subject_id: str, node_type: str | None = None, output: str | Path | None = None
) -> dict[str, Any]:
    """Explain the score of the node or transaction `subject_id`, and write a page to `output` or to the workspace.

    `node_type` resolves an ambiguous id. For a payment, it is the relationship. Return the "score" with its explanation
    as in fraud.json, a "note" or None, and the "page". If two endpoints of a payment are explained, the result is that
    of the higher score, and "other_endpoints" lists the other.
    """
    require_extra("fraud", "lightgbm")
    page_path = None if output is None else _resolve_output_path(output)
    workspace = Workspace.from_config(config)
    study_directory = download_live_study(workspace)
    from graphsage_dist.fraud.stored_study import StoredStudy
    from graphsage_dist.fraud.subject_explanations import explain_subject, find_subject

    study = StoredStudy(study_directory, workspace)
    subject = find_subject(study.feature_store, subject_id, node_type)
    explanations, note = explain_subject(study, subject, config.graph)
    alert = explanations[0]["alert"]
    if study.labels.is_on_payments:
        test_start = read_json(study_directory / FRAUD_RECORD_FILE)["test_from"]
        if parse_iso_timestamp(alert["time"]) < parse_iso_timestamp(test_start):
            note = f"{note or ''} {EARLY_PAYMENT_NOTE}".lstrip()

    page_directory = study.feature_store.event_graph.snapshot.directory / PAGE_DIRECTORY
    page_path = page_path or page_directory / f"{compute_cache_key(study_directory.name, *subject)}.html"
    title = f"{'payment' if subject.is_payment else subject.type_name} {subject_id}"
    with atomic_write(page_path) as temporary_path:
        temporary_path.touch(mode=0o600)
        temporary_path.write_text(render_explanation_page(title, study_directory.name, note, explanations), "utf-8")
    workspace.erasure_guard.check_no_concurrent_erasure(page_directory)
    result = {"study": study_directory.name, "score": alert["score"], "note": note, **explanations[0]}
    if len(explanations) > 1:
        result["other_endpoints"] = explanations[1:]
    return result | {"page": str(page_path)}


def _resolve_output_path(output: str | Path) -> Path:
    """Return `output` as an absolute path. Raise InputError unless it names a local HTML file."""
    if not isinstance(output, str | PathLike) or "://" in str(output):  # a URL may contain credentials, so omit it
        raise InputError("output must be a file on this machine. Set output=FILE.html.")
    path = Path(output).expanduser().resolve()
    if path.is_dir() or path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"`explain` writes an HTML page, but output={output} is no .html file. Set output=FILE.html.")
    return path
