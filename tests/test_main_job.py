"""The command line from a file to Cypher, as users run it."""

import json
import re
import subprocess

import pyarrow.parquet as pq
import pytest
from conftest import CLI_EXECUTABLE, find_tool, parse_csv_output, read_code_blocks, require_or_skip, run_cli

# Sets up a network namespace whose default route leads nowhere, so a stray connection is traced but reaches nothing.
ISOLATE_NETWORK_SCRIPT = """ip link set lo up && ip link add near type veth peer name far &&
ip address add 192.0.2.1/24 dev near &&
ip link set near up && ip link set far up && ip route add default via 192.0.2.2 && exec "$@" """


@pytest.fixture(scope="module")
def published_run(tmp_path_factory):
    """The workspace= override and the printed result of a finished `run`, while its database is running."""
    workspace_override = f"workspace={tmp_path_factory.mktemp('main')}"
    result = json.loads(
        run_cli("run", "data=synthetic", "data.nodes=5000", "train.max_steps=60", workspace_override).stdout
    )
    run_cli("db", "start", workspace_override)
    yield workspace_override, result
    run_cli("db", "stop", workspace_override)


def test_run_publishes_every_embedding_and_reingest_adds_nothing(published_run):
    workspace_override, result = published_run
    query = "MATCH (n:Entity) RETURN n.id AS id, n.type AS type, n.embedding AS embedding"
    stored_nodes = json.loads(run_cli("cypher", workspace_override, "format=json", stdin=query).stdout)
    written_nodes = (
        pq.read_table(f"{workspace_override.partition('=')[2]}/runs/latest/embeddings.parquet")
        .sort_by("id")
        .to_pylist()
    )
    assert sorted(stored_nodes, key=lambda node: node["id"]) == written_nodes
    assert len(written_nodes) == result["published"]
    assert json.loads(run_cli("ingest", "data=synthetic", "data.nodes=5000", workspace_override).stdout)["added"] == 0
    assert (
        run_cli("cypher", workspace_override, stdin="MATCH ()-[r:PAID]->() RETURN count(r) AS n").stdout == "n\n50000\n"
    )


def test_documented_cypher_queries_agree_with_exact_search(published_run):
    workspace_override, result = published_run
    exact_neighbors = parse_csv_output(run_cli("similar", "id=core-7", "among=core", workspace_override))
    nearest, pair, mules, unusual, versions = (
        parse_csv_output(
            run_cli(
                "cypher",
                workspace_override,
                "params.id=core-7",
                f"params.other={exact_neighbors[0]['id']}",
                stdin=recipe,
            )
        )
        for _, recipe in read_code_blocks("docs/cypher.md", "cypher")[:5]
    )
    assert list(exact_neighbors[0]) == ["id", "type", "cosine"]
    assert len({row["id"] for row in nearest} & {row["id"] for row in exact_neighbors}) >= 9
    assert float(pair[0]["cosine"]) == pytest.approx(float(exact_neighbors[0]["cosine"]), abs=1e-5)
    assert len(mules) == len(unusual) == 20
    assert max(float(row["cosine"]) for row in unusual) < result["edge_types"]["core-PAID->core"]["connected"]
    assert versions == [{"version": result["run"], "nodes": str(result["published"])}]


@pytest.mark.slow
def test_ray_run_has_equal_weights_on_all_ranks_and_uses_only_loopback(tmp_path):
    unshare = [find_tool("unshare"), "--net", "--map-root-user", "sh", "-c", ISOLATE_NETWORK_SCRIPT, "-"]
    require_or_skip(subprocess.run([*unshare, "true"]).returncode == 0, "this user cannot make a network namespace")
    trace = [
        find_tool("strace"),
        "-f",
        "--seccomp-bpf",
        "-o",
        tmp_path / "trace",
        "-e",
        "trace=connect,bind,sendto,sendmsg,sendmmsg",
    ]
    job = ["run", "data=synthetic", "data.nodes=500", "train=quick", "train.batch_size=64", f"workspace={tmp_path}"]
    subprocess.run(
        [*unshare, *trace, CLI_EXECUTABLE, *job, "cluster=ray", "cluster.trainers=2", "cluster.partitions=2"],
        check=True,
    )

    metrics = json.loads((tmp_path / "runs/latest/metrics.json").read_text())
    assert (metrics["trainers"], metrics["partitions"], metrics["steps"]) == (2, 2, 40)
    first_digest, second_digest = metrics["weight_digests"]
    assert first_digest == second_digest
    system_calls = (tmp_path / "trace").read_text(errors="replace")
    addresses = re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', system_calls)
    assert len(addresses) > 20
    assert set(addresses) <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert "htons(53)" not in system_calls
