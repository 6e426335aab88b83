"""Every retained version agrees with DuckDB, whatever is interleaved and whatever fails."""

import pytest
from seeds import USING_DEFAULT_SEEDS, seeds
from simulation import Simulation


@pytest.mark.parametrize("seed", seeds(4))
def test_against_the_model(lake, monkeypatch, seed):
    simulation = Simulation(lake, seed, monkeypatch)
    try:
        simulation.run(steps=250)
    finally:
        print(*simulation.trace[-40:], simulation.counts, sep="\n")
    assert simulation.counts["commits"] > 10
    if USING_DEFAULT_SEEDS:  # an odd seed may drop its tables at the wrong time
        assert simulation.counts["versions compared"] > 10 and simulation.counts["checkpoints"]
