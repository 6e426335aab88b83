"""Random queries give DuckDB's answers on warehouses of each size, also as workers are killed."""

import itertools

import pytest
from seeds import seeds
from shared_workers import EXCHANGE_MODES, SIZES, force_exchange_mode, kill_workers
from test_queries_property import QUERIES_PER_ROUND, explore


@pytest.mark.parametrize("seed", seeds(3, quick=0))
def test_answers_match_duckdb(twins, workers, monkeypatch, seed):
    workers.use(twins.db, SIZES[seed % 3])
    force_exchange_mode(monkeypatch, EXCHANGE_MODES[(seed + seed // 3) % 3])
    tasks = itertools.count(1)
    killed = kill_workers(
        monkeypatch, lambda task, kills: next(tasks) > 150 * (kills + 1) and kills < 2
    )
    assert explore(twins, seed)["queries"] >= 2 * QUERIES_PER_ROUND
    assert killed
