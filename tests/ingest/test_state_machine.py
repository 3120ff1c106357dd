"""Random sequences of commands against a real Neo4j, compared with an in-memory model after every step.

LEDGER_TEST_MINUTES=30 goes on with further seeds for that long.
"""

import os
import time
from collections import Counter
from dataclasses import dataclass, field, replace
from datetime import timedelta
from itertools import count

import pytest
from hypothesis import Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test
from small_bank import START_TIME, configure_small_model, kill_after_commits, make_week, make_weeks, write_table

from graphsage_dist import pipeline
from graphsage_dist.database.write import transactions as writer
from graphsage_dist.database.write import unload
from graphsage_dist.errors import DataQualityError, InputError

COLUMNS = ("source", "target", "amount", "timestamp", "transaction_id", "channel", "is_fraud")
CORE_COLUMNS = COLUMNS[:4]
WEEK_OPTIONS = {"count": 100, "account_count": 40}
HISTORY_WEEKS = 6
KILL_POINTS = st.none() | st.integers(1, 7)  # the number of commits after which a command is killed
NODE_IDS = st.sampled_from(["a0", "a1", "a2", "a3", "m0", "m1", "m2"])
TRANSACTION_IDS = st.integers(0, 11)


@dataclass
class ExpectedPayment:
    """A payment of the in-memory model. `owners` are the names of the files that contain it."""

    owners: set
    versions: list  # (load, values). The first created the payment, and is never taken back.

    @property
    def values(self):
        return {name: value for _, values in self.versions for name, value in values.items()}


@dataclass
class ExpectedGraph:
    """The in-memory model of what the graph must contain."""

    payments: dict = field(default_factory=dict)
    loads: dict = field(default_factory=dict)  # by file name: its source, and whether it had any payment
    erased_ids: set = field(default_factory=set)

    def select_rows(self, rows):
        return {key: row for key, row in rows.items() if not {row["source"], row["target"]} & self.erased_ids}

    def is_loaded(self, name):
        """A file is loaded again only if none of its payments is left."""
        is_present = any(name in payment.owners for payment in self.payments.values())
        return name in self.loads and (is_present or not self.loads[name][1])

    def has_conflict(self, rows):
        """Whether a row of a known payment is none of its versions."""
        for key, row in self.select_rows(rows).items():
            versions = [values for _, values in self.payments[key].versions] if key in self.payments else [row]
            if not any(all(values.get(name) == row[name] for name in CORE_COLUMNS) for values in versions):
                return True
        return False

    def add(self, name, source, rows):
        rows = self.select_rows(rows)
        self.loads[name] = source, bool(rows)
        for key, row in rows.items():
            payment = self.payments.setdefault(key, ExpectedPayment(set(), []))
            ignored_columns = CORE_COLUMNS if payment.versions and not source.corrections else ()
            payment.owners.add(name)
            payment.versions.append((name, {column: row[column] for column in row if column not in ignored_columns}))

    def remove(self, name):
        del self.loads[name]
        for key, payment in list(self.payments.items()):
            payment.owners.discard(name)
            payment.versions[1:] = [version for version in payment.versions[1:] if version[0] != name]
            if not payment.owners:
                del self.payments[key]

    def delete_node(self, node_id):
        for key, payment in list(self.payments.items()):
            if node_id in (payment.values["source"], payment.values["target"]):
                del self.payments[key]

    def erase(self, node_id):
        self.delete_node(node_id)
        self.erased_ids.add(node_id)
        for payment in self.payments.values():
            target = payment.values["target"]
            for _, values in reversed(payment.versions):
                if "target" in values:
                    if values["target"] == node_id:
                        values["target"] = target
                    target = values["target"]


def make_row(number, offset_hours=0):
    return {
        "source": f"a{number % 4}",
        "target": f"m{number % 3}",
        "amount": 20.0 + number,
        "timestamp": START_TIME - timedelta(hours=2 * number + 1 + offset_hours, seconds=7),
    }


def key_by_content(rows):
    return {(row["timestamp"], row["source"]): row for row in rows}


class LedgerMachine(RuleBasedStateMachine):
    """Each rule runs one command against Neo4j, and applies its expected effect to the model."""

    def __init__(self, config, database, directory, step_counts):
        super().__init__()
        self.config = replace(configure_small_model(config), workspace=str(directory / "workspace"))
        self.database = database
        self.directory = directory
        self.step_counts = step_counts
        self.model = ExpectedGraph()
        self.weeks = count(HISTORY_WEEKS)
        self.file_numbers = count()
        self.names_by_content = {}
        self.versions = []
        self.live_version = None
        database.query("MATCH (n) DETACH DELETE n")
        self.refresh_with_rows(make_weeks(range(HISTORY_WEEKS), **WEEK_OPTIONS), None)

    def write_file(self, rows, **settings):
        """The same rows always go to the same file."""
        name = self.names_by_content.setdefault(repr(rows), f"{next(self.file_numbers)}.csv")
        return name, write_table(self.directory / name, rows, **settings)

    def run_command(self, kill_point, command, *arguments):
        """Run a command to its end, maybe after a first attempt that is killed."""
        self.step_counts[command.__name__] += 1
        with kill_after_commits(kill_point or 10**9) as kills:
            result = command(self.config, *arguments)
        if kills:
            self.step_counts["kills"] += 1
            return command(self.config, *arguments)
        return result

    def refresh_with_rows(self, rows, kill_point):
        name, source = self.write_file(rows)
        self.live_version = self.run_command(kill_point, pipeline.refresh, source)["run"]
        self.versions.append(self.live_version)
        self.model.add(name, None, key_by_content(rows))

    @rule(
        variants=st.dictionaries(
            TRANSACTION_IDS, st.sampled_from([None] * 5 + list(CORE_COLUMNS[1:])), min_size=1, max_size=8
        ),
        channel=st.sampled_from(["web", "shop"]),
        corrections=st.booleans(),
        kill_point=KILL_POINTS,
    )
    def ingest_with_ids(self, variants, channel, corrections, kill_point):
        rows = {}
        for number, column in sorted(variants.items()):
            rows[number] = make_row(number) | {"transaction_id": number, "channel": channel}
            if column:
                rows[number][column] = make_row(number + 1)[column]
        name, source = self.write_file(list(rows.values()), corrections=corrections)
        if self.model.is_loaded(name):
            assert self.run_command(None, pipeline.ingest, source)["added"] == 0
        elif self.model.has_conflict(rows) and not corrections:
            with pytest.raises(InputError, match=r"data\.corrections=true"):
                pipeline.ingest(self.config, source)
            self.model.loads.pop(name, None)
        else:
            self.step_counts["corrections"] += self.model.has_conflict(rows)
            self.run_command(kill_point, pipeline.ingest, source)
            self.model.add(name, source, rows)

    @rule(
        first=st.integers(0, 20),
        length=st.integers(1, 16),
        channel=st.sampled_from(["web", "shop"]),
        kill_point=KILL_POINTS,
    )
    def ingest_without_ids(self, first, length, channel, kill_point):
        """Every fifth payment is made twice."""
        keys = []
        for number in range(first, first + length):
            copy_count = 2 if number % 5 == 0 else 1
            keys += [("plain", number, copy) for copy in range(copy_count)]
        rows = {key: make_row(key[1], offset_hours=49) | {"channel": channel} for key in keys}
        name, source = self.write_file(list(rows.values()))
        was_loaded = self.model.is_loaded(name)
        try:
            self.run_command(kill_point, pipeline.ingest, source)
        except InputError as error:
            assert "data.overlap=true" in str(error) and self.model.payments.keys() & rows.keys()
            self.compare_graph_with_model()
            self.run_command(kill_point, pipeline.ingest, replace(source, overlap=True))
        if not was_loaded:
            self.model.add(name, source, rows)

    @precondition(lambda self: any(isinstance(key, int) for key in self.model.payments))
    @rule(data=st.data(), kill_point=KILL_POINTS)
    def ingest_labels(self, data, kill_point):
        known_ids = sorted(key for key in self.model.payments if isinstance(key, int))
        labels = data.draw(st.dictionaries(st.sampled_from(known_ids), st.integers(0, 1), min_size=1))
        name = f"labels-{next(self.file_numbers)}.csv"
        rows = [{"transaction_id": number, "is_fraud": label} for number, label in labels.items()]
        source = write_table(self.directory / name, rows)
        self.run_command(kill_point, pipeline.ingest, source)
        self.model.loads[name] = source, False
        for number, label in labels.items():
            self.model.payments[number].versions.append((name, {"is_fraud": label}))

    @precondition(lambda self: any(source for source, _ in self.model.loads.values()))
    @rule(data=st.data(), kill_point=st.none() | st.integers(1, 2))
    def unload_file(self, data, kill_point):
        name = data.draw(st.sampled_from([name for name, (source, _) in self.model.loads.items() if source]))
        try:
            self.run_command(kill_point, pipeline.unload, self.model.loads[name][0])
        except InputError as error:  # the kill came after the last commit
            assert kill_point and "does not have" in str(error)
        self.model.remove(name)

    @rule(node_id=NODE_IDS, kill_point=KILL_POINTS)
    def erase_node(self, node_id, kill_point):
        self.run_command(kill_point, pipeline.erase, node_id, "account")
        self.model.erase(node_id)

    @rule(node_id=NODE_IDS)
    def delete_in_cypher(self, node_id):
        self.run_command(None, pipeline.cypher, "MATCH (n:Entity {id: $id}) DETACH DELETE n", {"id": node_id})
        self.model.delete_node(node_id)

    @rule(kill_point=KILL_POINTS)
    def refresh_with_good_week(self, kill_point):
        self.refresh_with_rows(make_week(next(self.weeks), **WEEK_OPTIONS), kill_point)

    @rule(kill_point=KILL_POINTS)
    def refresh_with_bad_week(self, kill_point):
        _, source = self.write_file(make_week(next(self.weeks), scale=100, **WEEK_OPTIONS))
        with pytest.raises(DataQualityError, match="typical amount"):
            self.run_command(kill_point, pipeline.refresh, source)
        self.step_counts["refusals"] += 1

    @rule(kill_point=st.integers(1, 3))
    def replace_unfinished_refresh(self, kill_point):
        week = next(self.weeks)
        with kill_after_commits(kill_point) as kills:
            pipeline.refresh(self.config, self.write_file(make_week(week, scale=1.5, **WEEK_OPTIONS))[1])
        assert kills and pipeline.snapshot(self.config)["transactions"] == len(self.model.payments)
        self.refresh_with_rows(make_week(week, **WEEK_OPTIONS), None)

    @precondition(lambda self: len(self.versions) > 1)
    @rule(kill_point=KILL_POINTS)
    def roll_back(self, kill_point):
        def publish_previous(config):
            return pipeline.publish(replace(config, run=self.live_version))

        self.versions.pop()
        self.live_version = self.versions[-1]
        self.run_command(kill_point, publish_previous)

    @invariant()
    def compare_graph_with_model(self):
        self.step_counts["comparisons"] += 1
        text = "MATCH (s)-[r]->(t) RETURN s.id, t.id, r.amount, r.timestamp, r.transaction_id, r.channel, r.is_fraud"
        actual = Counter((*row[:3], row[3].to_native(), *row[4:]) for row in self.database.query(text))
        expected = Counter(tuple(map(payment.values.get, COLUMNS)) for payment in self.model.payments.values())
        assert (actual - expected, expected - actual) == (Counter(), Counter())
        nodes = dict(self.database.query("MATCH (n:Entity) RETURN n.id, n.embedding_version"))
        assert not nodes.keys() & self.model.erased_ids
        assert set(nodes.values()) - {None} == {self.live_version}
        assert not self.database.query("MATCH (n:PendingLoad) RETURN n")


def test_graph_equals_the_model_after_every_command(config, database, tmp_path_factory, monkeypatch):
    monkeypatch.setattr(writer, "BATCH_CELLS", 12 * 5)
    monkeypatch.setattr(unload, "BATCH_ROWS", 5)
    deadline = time.monotonic() + 60 * float(os.environ.get("LEDGER_TEST_MINUTES", 0))
    step_counts = Counter()

    def create_machine():
        return LedgerMachine(config, database, tmp_path_factory.mktemp("machine"), step_counts)

    options = settings(max_examples=4, stateful_step_count=25, phases=[Phase.generate], derandomize=False)
    for number in count():
        run_state_machine_as_test(seed(number)(create_machine), settings=options)
        if time.monotonic() > deadline:
            break
    print(f"{number + 1} seeds: {dict(step_counts)}")
    assert step_counts["comparisons"] > 20
