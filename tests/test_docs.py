"""The examples in the README and the docs run, and the stored format is as described."""

import json
import re
import sqlite3
from contextlib import closing
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import skipstone

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [p for p in PAGES if examples(p, "python")], ids=lambda p: p.name)
def test_python_examples(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = {}
    for example in examples(page, "python"):
        exec(compile(example, page.name, "exec"), names)
    names["db"].close()
    printed = without_figures(capsys.readouterr().out)
    for output in examples(page, "text"):
        assert without_figures(output) in printed


def without_figures(text):
    return re.sub(r"[0-9][0-9.,]*", "#", text)


def test_sql_examples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with skipstone.connect("lake") as db:
        for example in examples(ROOT / "docs" / "sql.md", "sql"):
            db.sql(example)
        assert db.sql("SELECT count(*) FROM shop.sales").fetchall() == [(4,)]


def test_links():
    for page in PAGES:
        for target in re.findall(r"\]\(([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), (page, target)


def test_a_reader_written_from_the_format_page(db, lake):
    db.sql("CREATE TABLE t (n INT, h HUGEINT); CREATE INDEX i ON t (n DESC)")
    db.sql("INSERT INTO t VALUES (1, -5); INSERT INTO t VALUES (2, 7); OPTIMIZE")
    db.sql("INSERT INTO t VALUES (3, 0)")
    rows = []
    with closing(sqlite3.connect(lake / "skipstone.db")) as catalog:
        [(id_, body)] = catalog.execute("SELECT id, body FROM definitions WHERE kind = 'table'")
        names = [column["stored_name"] for column in json.loads(body)["columns"]]
        live = """SELECT body FROM cubes JOIN manifests ON id = cube_id
                  WHERE layout_id = ? AND removed IS NULL ORDER BY first_row"""
        for (manifest,) in catalog.execute(live, [id_]):
            for path in pa.ipc.open_stream(manifest).read_all()["file_paths"][0].as_py():
                rows += pq.read_table(lake / path, columns=names).to_pylist()
    assert [(row["n"], row["h"].int - 2**127) for row in rows] == [(1, -5), (2, 7), (3, 0)]
