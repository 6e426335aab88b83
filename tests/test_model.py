"""Every retained version agrees with DuckDB, whatever is interleaved and whatever fails."""

import os

import pytest
from simulation import Simulation

FIRST, LAST = map(int, os.environ.get("SKIPSTONE_SEEDS", "0-3").split("-"))


@pytest.mark.parametrize("seed", range(FIRST, LAST + 1))
def test_against_the_model(lake, monkeypatch, seed):
    simulation = Simulation(lake, seed, monkeypatch)
    try:
        simulation.run(steps=250)
    finally:
        print(*simulation.trace[-40:], simulation.counts, sep="\n")
    assert simulation.counts["commits"] > 10
    if "SKIPSTONE_SEEDS" not in os.environ:  # an odd seed may drop its tables at the wrong time
        assert simulation.counts["versions compared"] > 10
