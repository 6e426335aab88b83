"""Every retained version agrees with DuckDB, whatever is interleaved and whatever fails."""

import pytest
from seeds import ARE_USUAL, seeds
from simulation import Simulation


@pytest.mark.parametrize("seed", seeds(4))
def test_against_the_model(lake, monkeypatch, seed):
    simulation = Simulation(lake, seed, monkeypatch)
    try:
        simulation.run(steps=250)
    finally:
        print(*simulation.trace[-40:], simulation.counts, sep="\n")
    assert simulation.counts["commits"] > 10
    if ARE_USUAL:  # an odd seed may drop its tables at the wrong time
        assert simulation.counts["versions compared"] > 10
