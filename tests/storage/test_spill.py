"""What outgrows memory goes to a local file, and past `spill_size` to the bucket."""

import subprocess
import sys
import time

import pytest
from oracle import Twins

import skipstone

ROWS = "SELECT hash(i) AS h, md5(i::VARCHAR) AS s FROM range(2000000) r(i)"
TIGHT = {"memory_limit": "150MB", "threads": 1, "spill_size": "16MB"}
SPILLER = """
import sys, skipstone
db = skipstone.connect(sys.argv[1], **eval(sys.argv[2]))
db.sql(sys.argv[3])
print(flush=True)
sys.stdin.read()
"""


def spill_of(requests):
    return [each for each in requests if each.method == "PUT" and "/spill-" in each.path]


@pytest.mark.thorough
@pytest.mark.parametrize("index", ["(h)", "(h, s) AS 'zorder'"])
def test_a_build_spills_to_the_bucket(s3_lake, root_key, index):
    with s3_lake.connect(key=root_key, **TIGHT) as db:
        twins = Twins(db)
        twins.run(f"CREATE TABLE t AS {ROWS}")
        assert spill_of(s3_lake.requests_of(lambda: db.sql(f"CREATE INDEX i ON t {index}")))
        assert twins.scans("SELECT sum(hash(h, s)) FROM t WHERE h < 1e17")[0].source == "i"
    assert s3_lake.objects("lake/spill-") == []


@pytest.mark.thorough
@pytest.mark.parametrize("is_killed", [True, False])
def test_a_large_temp_table_is_gone_after_its_process(s3_lake, monkeypatch, is_killed):
    sql = f"CREATE TEMP TABLE big AS {ROWS}; INSERT INTO big FROM big"
    command = [sys.executable, "-c", SPILLER, s3_lake.url, repr(s3_lake.options | TIGHT), sql]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        with s3_lake.connect() as db:
            db.sql("VACUUM RETAIN 0 SECONDS")
        assert s3_lake.objects("lake/spill-")
        if is_killed:
            process.kill()
    assert process.returncode == (-9 if is_killed else 0)
    assert bool(s3_lake.objects("lake/spill-")) == is_killed
    later = time.time() + 3 * 86400
    monkeypatch.setattr(time, "time", lambda: later)
    with s3_lake.connect() as db:
        db.sql("VACUUM")
    assert s3_lake.objects() == ["lake/skipstone.json"]
    assert {path.name for path in s3_lake.cache.iterdir()} <= {"used"}


def test_with_no_bucket_the_budget_is_the_limit(lake, root_key):
    with skipstone.connect(lake, key=root_key, **TIGHT) as db:
        with pytest.raises(
            skipstone.OperationalError, match=r"^The .* spill_size or memory_limit.$"
        ):
            db.sql(f"CREATE TABLE t AS {ROWS}")
        assert db.sql("CREATE TABLE t AS FROM range(5000); SELECT count(*) FROM t").fetchone() == (
            5000,
        )


@pytest.mark.thorough
@pytest.mark.parametrize("undo", ["", "RESET temp_directory", "SET temp_directory = DEFAULT"])
def test_unencrypted_spill_goes_only_to_a_folder_that_is_named(
    lake, root_key, tmp_path, monkeypatch, undo
):
    monkeypatch.chdir(tmp_path)
    with skipstone.connect(lake, key=root_key, memory_limit="60MB", threads=1) as db:
        db.sql(f"SET temp_directory = 'named'; {undo}")
        db.sql(f"CREATE TEMP TABLE big AS {ROWS}")
        assert db.sql("SELECT count(*) FROM big").fetchall() == [(2000000,)]
        spilled = {path.parent.name for path in tmp_path.rglob("duckdb_temp*")}
    assert spilled == (set() if undo else {"named"})
