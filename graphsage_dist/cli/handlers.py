"""The table of commands. Each handler maps the composed settings to a call of `pipeline`.

A handler either returns a summary, which the caller prints, or prints its own rows and returns None.
"""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from graphsage_dist import pipeline
from graphsage_dist.cli.accepted_keys import is_graph_inspection
from graphsage_dist.config.compose import Settings
from graphsage_dist.errors import Failure, InputError
from graphsage_dist.source import has_input
from graphsage_dist.utils.logging import log
from graphsage_dist.utils.output import is_table_format, print_rows


class Command(NamedTuple):
    """A command's line in `--help`, and the function that runs it."""

    help: str
    handler: Callable[[Settings], dict[str, Any] | None]


def _handle_inspect(settings: Settings) -> dict[str, Any]:
    if is_graph_inspection(settings):
        return pipeline.inspect_graph(settings.config)
    return pipeline.inspect(settings.source)


def _handle_unload(settings: Settings) -> dict[str, Any]:
    load_id = settings.options.load
    if load_id is None and has_input(settings.source):
        return pipeline.unload(settings.config, settings.source)
    if load_id is not None and not has_input(settings.source):
        return pipeline.unload(settings.config, load_id)
    raise InputError("unload needs either the data settings of an ingest, or load=NUMBER from `loads`.")


def _handle_erase(settings: Settings) -> dict[str, Any]:
    if settings.options.id is None:
        raise InputError("erase needs id=ID.")
    return pipeline.erase(settings.config, settings.options.id, settings.options.type)


def _handle_explain(settings: Settings) -> dict[str, Any]:
    options = settings.options
    if options.id is None:
        raise InputError("explain needs id=ID, the id of an account or of a transaction.")
    result = pipeline.explain(settings.config, options.id, options.type, options.output)
    if not is_table_format(options.format):
        return result
    reasons = {f"reason {rank}": reason["text"] for rank, reason in enumerate(result["reasons"], 1)}
    return {key: result[key] for key in ("study", "score", "note", "page") if result[key] is not None} | reasons


def _handle_promote(settings: Settings) -> dict[str, Any]:
    if settings.options.study is None:
        raise InputError("promote needs study=NAME. `runs` lists the fraud studies.")
    return pipeline.promote(settings.config, settings.options.study)


def _handle_prune(settings: Settings) -> dict[str, Any]:
    if settings.options.keep is None:
        raise InputError("prune needs keep=N, the number of runs to keep.")
    return pipeline.prune(settings.config, settings.options.keep)


def _handle_loads(settings: Settings) -> None:
    columns, rows = pipeline.loads(settings.config)
    print_rows(columns, rows, settings.options.format, max_cell_width=None)


def _handle_runs(settings: Settings) -> None:
    columns, rows = pipeline.runs(settings.config)
    print_rows(columns, rows, settings.options.format, max_cell_width=None)


def _handle_backfill(settings: Settings) -> None:
    columns, rows = pipeline.backfill(settings.config, settings.source)
    print_rows(columns, rows, settings.options.format, max_cell_width=None)


def _handle_similar(settings: Settings) -> None:
    options = settings.options
    if options.id is None:
        raise InputError("similar needs id=ID.")
    neighbors = pipeline.similar(settings.config, options.id, options.type, options.top, options.among)
    print_rows(["id", "type", "cosine"], neighbors, options.format)


def _handle_drift(settings: Settings) -> dict[str, Any]:
    options = settings.options
    if options.id is None:
        return pipeline.drift(settings.config)
    return pipeline.node_drift(settings.config, options.id, options.type, options.top)


def _handle_brands(settings: Settings) -> None:
    options = settings.options
    if options.id is None:
        raise InputError("brands needs id=NAME, a brand or a merchant's id.")
    brands = pipeline.brands(settings.config, options.id, options.type, options.brand)
    columns, rows = brands.nearest(options.id, options.top)
    print_rows(columns, rows, options.format)


def _handle_analogy(settings: Settings) -> None:
    options = settings.options
    if len(options.names) != 3:
        raise InputError("analogy needs three names, as in \"names=[aldi,waitrose,'premier inn']\".")
    brands = pipeline.brands(settings.config, options.names[0], options.type, options.brand)
    columns, rows = brands.analogy(options.names, options.top)
    print_rows(columns, rows, options.format)


def _handle_direction(settings: Settings) -> None:
    options = settings.options
    if not options.pairs or any(len(pair) != 2 for pair in options.pairs):
        raise InputError("direction needs pairs of names, as in \"pairs=[[aldi,waitrose],['premier inn',hilton]]\".")
    first_name, _ = options.pairs[0]
    brands = pipeline.brands(settings.config, first_name, options.type, options.brand)
    columns, rows = brands.direction(options.pairs)
    print_rows(columns, rows, options.format)


def _handle_cypher(settings: Settings) -> None:
    if sys.stdin.isatty():
        log.info("Type a query, then Ctrl-D.")
    query = sys.stdin.buffer.read().decode("utf-8-sig").strip()
    if not query:
        raise InputError("cypher reads its query from standard input, which was empty.")
    columns, rows = pipeline.cypher(settings.config, query, settings.options.params)
    print_rows(columns, rows, settings.options.format)


def _handle_doctor(settings: Settings) -> None:
    from graphsage_dist.commands.doctor import run_diagnostics

    diagnostics = run_diagnostics(settings.config)
    print_rows(["check", "status", "detail"], diagnostics, settings.options.format, max_cell_width=None)
    if failed_checks := [diagnostic.check for diagnostic in diagnostics if diagnostic.status == "problem"]:
        raise Failure(f"There is a problem with {' and '.join(failed_checks)}.")


COMMANDS = {
    "run": Command(
        "Run ingest, snapshot, train, embed, publish and report on data.path=FILE.",
        lambda settings: pipeline.run(settings.config, settings.source),
    ),
    "ingest": Command(
        "Add the transactions of data.path=FILE to Neo4j.",
        lambda settings: pipeline.ingest(settings.config, settings.source),
    ),
    "snapshot": Command(
        "Read the graph from Neo4j into arrays, and compute the node features.",
        lambda settings: pipeline.snapshot(settings.config, settings.source),
    ),
    "train": Command(
        "Train a model on the latest snapshot.",
        lambda settings: pipeline.train(settings.config, source=settings.source),
    ),
    "embed": Command(
        "Write every node's embedding to a Parquet file.",
        lambda settings: pipeline.embed(settings.config, source=settings.source),
    ),
    "publish": Command(
        "Write a run's embeddings to Neo4j, and index them.", lambda settings: pipeline.publish(settings.config)
    ),
    "report": Command("Write a run's report.html.", lambda settings: pipeline.report(settings.config)),
    "refresh": Command(
        "Run the weekly job: check data.path=FILE, add it to the graph and publish a new version.",
        lambda settings: pipeline.refresh(settings.config, settings.source),
    ),
    "backfill": Command("Build a version for each past period from refresh.start=DATE.", _handle_backfill),
    "repeat": Command(
        "Train run=NAME again with its own settings, and compare the weights.",
        lambda settings: pipeline.repeat(settings.config),
    ),
    "inspect": Command(
        "Preview data.path=FILE or the existing graph at neo4j.uri, and store nothing.", _handle_inspect
    ),
    "loads": Command("List the files that were loaded into the graph.", _handle_loads),
    "unload": Command("Remove the transactions of data.path=FILE or load=NUMBER from the graph.", _handle_unload),
    "erase": Command("Remove the node id=ID and its payments from Neo4j and from all stored results.", _handle_erase),
    "runs": Command("List the runs, versions and fraud studies, with their metrics and which are live.", _handle_runs),
    "prune": Command("Delete all runs but the latest keep=N, and the files that only they need.", _handle_prune),
    "export": Command(
        "Write the latest snapshot to export.to=DIR, in NVIDIA's layout.",
        lambda settings: pipeline.export(settings.config, settings.source),
    ),
    "features": Command(
        "Write every node's aggregate and money-flow features to output=FILE.parquet.",
        lambda settings: pipeline.features(settings.config, settings.options.output, settings.source),
    ),
    "fraud": Command(
        "Train fraud models, measure what the graph adds to them, and write alerts.",
        lambda settings: pipeline.fraud(settings.config, settings.source),
    ),
    "score": Command(
        "Score the payments of data.path=FILE, or all accounts, with the live fraud model, into output=FILE.parquet.",
        lambda settings: pipeline.score(settings.config, settings.options.output, settings.source),
    ),
    "explain": Command("Explain the fraud score of the account or payment id=ID.", _handle_explain),
    "promote": Command(
        "Make the model of the fraud study=NAME live, which also rolls back to an earlier one.", _handle_promote
    ),
    "drift": Command("Measure how embeddings changed between versions, for all nodes or for id=ID.", _handle_drift),
    "serve": Command(
        "Answer HTTP requests for embeddings, scores and explanations.",
        lambda settings: pipeline.serve(settings.config),
    ),
    "similar": Command("List the nodes nearest to id=ID.", _handle_similar),
    "brands": Command("List the brands nearest to id=NAME.", _handle_brands),
    "analogy": Command("List the brands that relate to C as B relates to A, for names=[A,B,C].", _handle_analogy),
    "direction": Command("Project every brand onto the direction of pairs=[[LOW,HIGH],...].", _handle_direction),
    "cypher": Command("Run the Cypher query that is given on standard input.", _handle_cypher),
    "db start": Command(
        "Start the workspace's Neo4j server, and keep it running between commands.",
        lambda settings: pipeline.start_database(settings.config),
    ),
    "db stop": Command("Stop the workspace's Neo4j server.", lambda settings: pipeline.stop_database(settings.config)),
    "doctor": Command("Check Java, Neo4j, Ray, GPUs, storage and memory.", _handle_doctor),
}
