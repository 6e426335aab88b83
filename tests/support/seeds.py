"""The seeds of a random test. SKIPSTONE_SEEDS=100-400 runs others."""

import os

import pytest

ARE_USUAL = "SKIPSTONE_SEEDS" not in os.environ


def seeds(count, quick=1, step=1):
    """All but the first `quick` are for the thorough run."""
    if not ARE_USUAL:
        first, last = map(int, os.environ["SKIPSTONE_SEEDS"].split("-"))
        return range(first, last + 1, step)
    return [
        pytest.param(seed, marks=[pytest.mark.thorough] * (at >= quick))
        for at, seed in enumerate(range(0, count, step))
    ]
