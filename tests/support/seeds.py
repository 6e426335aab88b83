"""The seeds of the randomized tests. SKIPSTONE_SEEDS=100-400 runs that range instead."""

import os

import pytest

# A test may assert that its default seeds reach every case. Other seeds need not.
USING_DEFAULT_SEEDS = "SKIPSTONE_SEEDS" not in os.environ


def seeds(count, quick=1, step=1):
    """Return the seeds below `count` as pytest parameters, all but the first `quick` thorough."""
    if not USING_DEFAULT_SEEDS:
        first, last = map(int, os.environ["SKIPSTONE_SEEDS"].split("-"))
        return range(first, last + 1, step)
    return [
        pytest.param(seed, marks=[pytest.mark.thorough] * (at >= quick))
        for at, seed in enumerate(range(0, count, step))
    ]
