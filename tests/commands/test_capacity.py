"""The check that a job fits the machine's memory and disk."""

import re

import pytest
from conftest import run_cli

from graphsage_dist.commands import capacity
from graphsage_dist.commands.capacity import GIB, check_capacity
from graphsage_dist.config import Config
from graphsage_dist.config.compose import compose_settings
from graphsage_dist.errors import InputError
from graphsage_dist.graph.schema import Size


def test_oversized_source_is_rejected_before_it_is_read(tmp_path):
    process = run_cli(
        "run", "data=synthetic", "data.nodes=2000000000", f"workspace={tmp_path / 'w'}", check=False, timeout=60
    )
    assert process.returncode == 2
    assert "2,000,000,000 nodes" in process.stderr
    assert not (tmp_path / "w").exists()


@pytest.mark.parametrize(
    ("size", "settings", "expected_advice"),
    [
        (Size(10**7, 10**8), [], "neo4j.page_cache_gb"),
        (Size(10**5, 10**6), ["train.batch_size=100000"], "train.batch_size"),
        (Size(10**7, 10**7, 6), ["cluster.partitions=4"], "cluster.partitions=1"),
    ],
)
def test_settings_suggested_by_capacity_error_pass_the_check(monkeypatch, size, settings, expected_advice):
    monkeypatch.setattr(capacity, "get_total_memory_bytes", lambda: 8 * GIB)
    settings = [*settings, "cluster.device=cpu"]
    monkeypatch.setattr(capacity, "estimate_disk_bytes", lambda *_: 0)
    with pytest.raises(InputError, match=expected_advice) as error_info:
        check_capacity(compose_settings(settings).config, size)
    suggested_settings = re.findall(r"\S+=\d+", str(error_info.value))
    check_capacity(compose_settings([*settings, *suggested_settings]).config, size)


def test_small_job_fits_in_memory_and_huge_job_exceeds_disk(monkeypatch):
    monkeypatch.setattr(capacity, "get_total_memory_bytes", lambda: 3 * GIB)
    assert capacity.estimate_memory_bytes(Config(), Size(50_000, 300_000), capacity.STAGES) < 2 * GIB
    with pytest.raises(InputError, match="GiB of disk"):
        check_capacity(Config(), Size(50_000, 10**13), ["train"])
