import pytest
from hundred import ROWS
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


@pytest.fixture(scope="module")
def hundred(tmp_path_factory):
    with skipstone.connect(tmp_path_factory.mktemp("hundred") / "lake") as db:
        twins = Twins(db)
        twins.duck.execute(f"CREATE TABLE t AS {ROWS}")
        db.sql(f"CREATE TABLE t WITH (file_rows = 1000) AS {ROWS}")
        assert 100 <= len(db.sql("SHOW FILES FROM t").fetchall()) <= 150
        yield twins


@pytest.fixture
def save(tmp_path):
    def save(text, name="rows.csv"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / name

    return save
