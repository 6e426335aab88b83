"""A lake on S3 and PostgreSQL leaks nothing if encrypted, and survives faults in all of them."""

import json
import os
import random
import shutil
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path

import bank_writer
import pandas as pd
import pytest
from bank_harness import audit, bank_writers
from proxies import TcpProxy

import skipstone

pytestmark = pytest.mark.thorough

MARKER = "qzMarker7Vx"
FEATURES = f"""
    CREATE TABLE t (id BIGINT, s VARCHAR DEFAULT '{MARKER}', p VARCHAR) PARTITIONED BY (p);
    INSERT INTO t SELECT i, '{MARKER}' || i, '{MARKER}' || i % 2 FROM range(20000) r(i);
    CREATE INDEX sorted ON t (s); CREATE INDEX curve ON t (s, id) AS 'zorder';
    CREATE INDEX by_text ON t ((s || '{MARKER}'));
    CREATE INDEX bloom ON t (s) AS 'bloom'; CREATE INDEX grams ON t (s) AS 'ngram';
    CREATE INDEX bitmap ON t (p) AS 'bitmap'; CREATE INDEX compact ON t (s) AS 'compact';
    INSERT INTO t (id) VALUES (-1); INSERT INTO t VALUES (-2, repeat('{MARKER}', 200000), 'p');
    UPDATE t SET s = s || '{MARKER}' WHERE id < 100; DELETE FROM t WHERE s = '{MARKER}200';
    ALTER TABLE t ADD COLUMN later VARCHAR DEFAULT '{MARKER}';
    CREATE VIEW v AS FROM t WHERE s <> '{MARKER}';
    CREATE MATERIALIZED VIEW m AS SELECT p, max(s) AS top FROM t WHERE s <> '{MARKER}' GROUP BY p;
    CREATE TABLE k PRIMARY KEY (s) AS SELECT s, id FROM t WHERE id > 0;
    INSERT INTO k VALUES ('{MARKER}1', 0); CREATE TABLE c CLONE k;
    MERGE INTO k USING (VALUES ('{MARKER}!', 1)) u(s, id) ON k.s = u.s WHEN NOT MATCHED THEN INSERT;
    FROM t WHERE s = '{MARKER}7'; FROM t WHERE later = '{MARKER}'; FROM changes('t', 1); ADVISE;
    OPTIMIZE; RESTORE t TO VERSION AS OF 12;
    CREATE TEMP TABLE big AS SELECT '{MARKER}' || md5(i::VARCHAR) AS s FROM range(4000000) r(i);
    SELECT count(*) FROM (FROM big ORDER BY s OFFSET 1)
"""


def holders(paths, text=MARKER):
    found = []
    for path in paths:
        with suppress(OSError):  # it is no file, or is gone
            found += [path] if path.is_file() and text.encode() in path.read_bytes() else []
    return found


@pytest.mark.skipif(not os.path.exists("/proc/self/fd"), reason="needs Linux")
@pytest.mark.parametrize("is_encrypted", [True, False])
def test_written_text_is_found_in_storage_only_without_encryption(
    s3_lake, own_postgres, root_key, tmp_path, monkeypatch, is_encrypted
):
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    monkeypatch.chdir(temporary)
    (csv := tmp_path / "rows.csv").write_text(f"id;s\n1,5;{MARKER}\n", "utf-16")
    source = s3_lake.moto.new_bucket()
    s3_lake.moto.s3.put_object(Bucket=source, Key="rows.csv", Body=f"s\n{MARKER}\n")
    options = {"catalog": own_postgres.new_url(), "key": root_key if is_encrypted else None}
    with s3_lake.connect(**options, memory_limit="150MB", threads=1, spill_size="40MB") as db:
        db.write("frame", pd.DataFrame({"s": [MARKER]}))
        db.load("file", csv, encoding="utf-16")
        db.load("remote", f"s3://{source}/rows.csv")
        db.sql(FEATURES)
        with pytest.raises(skipstone.Error):
            db.sql(f"SELECT '{MARKER}'::INT FROM t")
        if is_encrypted:
            db.sql("ROTATE KEYS; REKEY; FROM t")
        open_files = Path("/proc/self/fd").iterdir()
        nameless = [fd for fd in open_files if str(tmp_path) in os.path.realpath(fd)]
        found = {"local spill": bool(holders(nameless))}
        for name in ("spill-", "data/"):
            objects = map(s3_lake.get, s3_lake.objects(f"lake/{name}"))
            found[name] = any(MARKER.encode() in each for each in objects)
        assert holders(temporary.rglob("*")) == []
    found |= {
        "cache": bool(holders(s3_lake.cache.rglob("*"))),
        "catalog": own_postgres.holds(MARKER),
    }
    assert found == dict.fromkeys(found, not is_encrypted)
    assert MARKER not in str(s3_lake.objects())
    assert bool(holders(s3_lake.cache.rglob("*"), "PAR1")) != is_encrypted


@pytest.fixture
def own_postgres(postgres):
    with closing(type(postgres)()) as server:
        yield server


def test_two_writers_under_all_faults(s3_lake, postgres, root_key, tmp_path):
    rng = random.Random(0)
    with closing(TcpProxy(postgres.port)) as proxy:
        s3_lake.options |= {"catalog": postgres.new_url(proxy.port), "key": root_key}
        with s3_lake.connect() as db:
            bank_writer.open_bank(db)
        s3_faults, catalog_faults = [500, 503, "drop", "lose", "cut"], ["drop", "lose", "hang"]
        s3_lake.proxy.fault = lambda _: rng.choice(s3_faults) if rng.random() < 0.08 else None
        proxy.fault = lambda _: rng.choice(catalog_faults) if rng.random() < 0.01 else None
        options = json.dumps(s3_lake.options | {"cache_dir": str(tmp_path / "writer{number}")})
        with bank_writers(s3_lake.url, BANK_WRITER_OPTIONS=options) as writers:
            for _ in range(2):
                writers.start()
            writers.read_until("done")
            end = time.monotonic() + 20
            while time.monotonic() < end:
                for harm in (
                    delete_a_cache,
                    damage_a_cache,
                    lambda _: postgres.crash_and_restart(),
                ):
                    for _ in range(15):
                        writers.read_until("done")
                    harm(tmp_path / f"writer{rng.randint(1, 2)}")
        s3_lake.proxy.fault = proxy.fault = lambda _: None
        assert {id_ // 10**6 for id_ in writers.acknowledged} == {1, 2}
        with s3_lake.connect_cold() as db:
            for mode in ("false", "'always'"):
                db.sql(f"SET use_indexes = {mode}")
                audit(db, writers.acknowledged)
            stored = [id_ for (id_,) in db.sql("SELECT id FROM transfers")]
            assert (
                len(set(stored)) == len(stored) <= len(writers.acknowledged) + 2
            )  # killed at last
            assert db.check() == []


def delete_a_cache(folder):
    shutil.rmtree(folder, ignore_errors=True)


def damage_a_cache(folder):
    for path in folder.glob("*"):
        with suppress(OSError), path.open("r+b") as file:
            file.seek(4096)
            file.write(b"damage")
