"""The dialect passes SQLAlchemy's own suite, apart from the tests that are named here."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import skipstone

EXCLUDED = {
    "test_string_length_reflection": "as in DuckDB, the length of a VARCHAR is not kept",
    "numeric_many_decimals": "DuckDB divides decimals as floats",
    "JSONTest and _decimal1": "DuckDB reads a number in JSON as a float",
    "test_window_range": "it expects an order that its query does not ask for",
    "test_huge_int and not accommodation": "its table is younger than its transaction's snapshot",
    "LastrowidTest and test_last_inserted_id": "without RETURNING, nothing tells the new key",
    "test_dialect_user_setting_is_restored": "it needs two isolation levels",
}


@pytest.mark.thorough
@pytest.mark.plain_folder
@pytest.mark.parametrize("part", ["ComponentReflectionTest", "not ComponentReflectionTest"])
def test_sqlalchemys_suite(lake, part):
    with skipstone.connect(lake) as db:
        db.sql("CREATE SCHEMA test_schema; CREATE SCHEMA test_schema_2")
    chosen = " and ".join([part, *(f"not ({each})" for each in EXCLUDED)])
    options = "-q", "--tb=short", "--dburi", f"skipstone:///{lake}", "-k", chosen
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "suite.py", *options],
        cwd=Path(__file__).with_name("compliance"), capture_output=True, text=True,
    )  # fmt: skip
    assert done.returncode == 0, done.stdout[-20_000:] + done.stderr
    assert int(re.findall(r"(\d+) passed", done.stdout)[-1]) > 500
