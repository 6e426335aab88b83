"""Nothing that writes to a path of the user's can change a lake's own files."""

import os
from pathlib import Path

import pytest
from click.testing import CliRunner

import skipstone
from skipstone import NotSupportedError, ProgrammingError
from skipstone.cli.main import main

pytestmark = pytest.mark.plain_folder
OWN = "a lake's own"


@pytest.fixture
def db(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    with skipstone.connect("home/lake") as db:
        db.sql("CREATE TABLE t AS SELECT 1 a, 2 b; CHECKPOINT")
        yield db
    with skipstone.connect("home/lake") as again:
        assert again.sql("FROM t").fetchall() == [(1, 2)] and again.check() == []


def test_no_spelling_of_a_path_reaches_the_lake(db, tmp_path):
    [data] = Path("home/lake").rglob("*.parquet")
    os.symlink("home/lake/skipstone.db", "soft")
    os.symlink("home/lake/data", "into")
    os.link(data, "hard")
    skipstone.connect("other").close()
    catalog = "home/lake/skipstone.db"
    paths = [catalog, f"{catalog}-wal", f"{catalog}-journal", "home/lake/skipstone.json", str(data)]
    paths += [f"~/{catalog}", f"file://{tmp_path}/{catalog}", f"file:{tmp_path}/{catalog}"]
    paths += ["soft", "hard", "into/new.csv", "into/../skipstone.db", f"home/../{catalog}"]
    paths += ["home/lake/accounts/x", "home/lake/iceberg", "other/skipstone.db"]
    Path("rows.csv").write_text("a,b\nx,y\n")
    for path in paths:
        with pytest.raises(ProgrammingError, match=OWN):
            db.sql(f"COPY t TO '{path}' (FORMAT csv, USE_TMP_FILE false)")
        with pytest.raises(ProgrammingError, match=OWN):
            db.sql("FROM t").to_file(path)
        with pytest.raises(ProgrammingError, match=OWN):
            db.load("t", "rows.csv", rejects=path)


def test_no_parameter_or_expression_for_a_path_reaches_the_lake(db):
    path = "home/lake/skipstone.db"
    db.sql(f"SET VARIABLE p = '{path}'; CREATE TEMP MACRO p() AS '{path}'")
    for statement, params in [
        ("COPY t TO ?", [path]),
        ("COPY (SELECT ?) TO ?", ["fine.csv", path]),
        ("COPY (SELECT $2) TO ($1 || '.db')", [path[:-3], "fine.csv"]),
        ("COPY t TO $p (FORMAT csv)", {"p": path}),
        ("COPY t TO (getvariable('p'))", None),
        ("COPY t TO (p())", None),
        (f'COPY t TO "{path}"', None),
        (f"COPY t TO $${path}$$", None),
        ("SET temp_directory = 'home/lake/data'", None),
        ("SET temp_directory = 'home/lake/' || 'data'", None),
        ("CREATE INDEX i ON TABLE t (a) AS 'compact' LOCATION 'home/lake/accounts/i'", None),
    ]:
        with pytest.raises(ProgrammingError, match=OWN):
            db.sql(statement, params)
    for statement in (
        f"WITH c AS (COPY t TO '{path}') SELECT 1",
        f"EXPLAIN ANALYZE COPY t TO '{path}'",
        f"SET profiling_output = '{path}'",
        f"SET log_query_path = '{path}'",
        f"CALL enable_profiling(save_location = '{path}')",
        "EXPORT DATABASE 'home/lake'",
        f"ATTACH '{path}'",
        "COPY t TO 's3://bucket/lake/data/x.csv'",
        "COPY t TO 'skipstone://drafts/x.csv'",
    ):
        with pytest.raises(NotSupportedError):
            db.sql(statement)
    with pytest.raises(ProgrammingError, match=OWN):
        db.sql("SET home_directory = 'home/lake'; COPY t TO '~/skipstone.db'")
    assert OWN in CliRunner().invoke(main, ["keygen", f"{path}-journal"]).output


def test_a_folder_of_files_cannot_hold_a_lake_or_lead_to_one(db):
    db.sql("CREATE INDEX i ON TABLE t (a) AS 'compact' LOCATION 'indexes'")
    Path("linked").mkdir()
    os.symlink("../home", "linked/a=1")
    for folder in (".", "home", "home/lake/", "home/lake/data", "indexes", "linked"):
        for options in ("PARTITION_BY a, OVERWRITE", "PER_THREAD_OUTPUT, OVERWRITE_OR_IGNORE"):
            with pytest.raises(ProgrammingError, match=OWN):
                db.sql(f"COPY t TO '{folder}' ({options})")
    for option in (
        "FILENAME_PATTERN '../home/lake/data/x'",
        f"FILENAME_PATTERN ('{Path.cwd()}' || '/home/lake/data/x')",
        "FILE_EXTENSION '/../../x'",
    ):
        with pytest.raises(ProgrammingError, match="lead out"):
            db.sql(f"COPY t TO 'out' (PER_THREAD_OUTPUT, {option})")
    with pytest.raises(skipstone.Error, match="PARTITION_PATH"):
        db.sql(f"COPY t TO 'out' (PARTITION_BY a, PARTITION_PATH ('{Path.cwd()}/home/lake/data'))")


def test_a_lakes_files_outside_its_folder_are_protected_too(tmp_path, root_key):
    (folder := tmp_path / "catalogs").mkdir()
    (cached := tmp_path / "blocks").mkdir()
    options = {"catalog": f"sqlite:///{folder}/c.db", "key": root_key, "cache_dir": cached}
    with skipstone.connect(tmp_path / "lake", **options) as db:
        db.sql("CREATE TABLE t AS SELECT 1 a; CREATE ACCOUNT other")
        [of_account] = folder.glob("c-*.db")
        paths = [folder / "c.db", folder / "c.db-shm", of_account, f"{of_account}-wal", folder]
        for path in (*paths, tmp_path / "key", cached / "used", cached / ("a" * 40)):
            with pytest.raises(ProgrammingError, match=OWN):
                db.sql("COPY t TO ?", [str(path)])
        for path in (folder / "c.csv", cached / "t.csv", tmp_path / "key.csv"):
            db.sql("COPY t TO ?", [str(path)])
            assert path.read_text() == "a\n1\n"


def test_other_files_can_lie_beside_a_lakes(db):
    db.sql("COPY t TO 'home/lake/data.csv'; COPY t TO bare.csv; COPY t TO '~/mine.csv'")
    os.link("bare.csv", "twin.csv")
    db.sql("FROM t").to_file("twin.csv")
    for _ in range(2):
        db.sql("COPY t TO 'home/lake/exports' (PARTITION_BY a, OVERWRITE, FILENAME_PATTERN part)")
    db.sql("COPY (FROM t WHERE a = ?) TO ?", [1, "typed.parquet"])
    db.sql("SET temp_directory = 'home'")
    for path in ("home/lake/data.csv", "bare.csv", "mine.csv", "twin.csv", "typed.parquet"):
        assert db.sql(f"FROM '{path}'").fetchall() == [(1, 2)]
    assert Path("home/lake/exports/a=1/part0.csv").read_text() == "b\n2\n"


def test_an_options_name_may_stand_in_a_value(db):
    db.sql("COPY t TO 'a.parquet' (KV_METADATA {file_extension: '/x', format: 'csv'})")
    db.sql("COPY (SELECT 1 filename_pattern) TO 'b.parquet' WITH (FIELD_IDS {filename_pattern: 1})")
    assert db.sql("SELECT a, b, filename_pattern FROM 'a.parquet', 'b.parquet'").fetchone() == (
        1,
        2,
        1,
    )


def test_appending_does_not_search_the_folder(db):
    db.sql("COPY t TO 'home' (PARTITION_BY a, APPEND)")
    assert db.sql("SELECT b FROM 'home/a=1/*.csv'").fetchall() == [(2,)]
    for more in ("FILENAME_PATTERN 'lake/data/{uuid}'", "PARTITION_PATH ('lake/data')"):
        with pytest.raises(ProgrammingError, match=OWN):
            db.sql(f"COPY t TO 'home' (PARTITION_BY a, APPEND, {more})")
    with pytest.raises(ProgrammingError, match=OWN):
        db.sql("COPY t TO 'home/lake/data' (PARTITION_BY a, APPEND)")
