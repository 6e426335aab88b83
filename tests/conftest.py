import pytest
from oracle import Twins

import skipstone


@pytest.fixture
def lake(tmp_path):
    return tmp_path / "lake"


@pytest.fixture
def db(lake):
    with skipstone.connect(lake) as connection:
        yield connection


@pytest.fixture
def twins(db):
    return Twins(db)
