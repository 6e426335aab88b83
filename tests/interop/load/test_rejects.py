"""A load's error says which row is bad, and with `rejects` the other rows load."""

import gzip
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import skipstone

TABLE = "CREATE TABLE t (id INT NOT NULL, note VARCHAR, qty INT)"
MESSY = 'Stock\r\n\r\nid,note,qty\r\n1,"two\r\nlines",5\r\n\r\n,,\r\n2,b,6.75\r\n3,c,7\r\n'


@pytest.mark.parametrize("pack", [str.encode, lambda text: gzip.compress(text.encode())])
def test_the_line_is_the_one_that_an_editor_shows(db, save, pack):
    db.sql(TABLE)
    with pytest.raises(skipstone.DataError, match=r"""b.csv", line 8: Column "qty".*'6\.75'"""):
        db.load("t", save("id,qty\n7,7\n", "a.csv"), save(pack(MESSY), "b.csv"))
    with pytest.raises(skipstone.IntegrityError, match=r'line 3: Column "id" is NOT NULL'):
        db.load("t", save(pack("id,qty\n1,1\n,2\n")))
    assert db.sql("FROM t").fetchall() == []


def test_rejects_keep_the_bad_lines_under_their_header(db, save, tmp_path, caplog):
    db.sql(TABLE)
    rejects = tmp_path / "bad.csv"
    text = MESSY + '4,short\r\n5,"never closed,1\r\n,no id,1\r\n6,f,8'
    assert db.load("t", save(text), rejects=rejects).rowcount == 3
    assert db.sql("FROM t").fetchall() == [(1, "two\r\nlines", 5), (3, "c", 7), (6, "f", 8)]
    assert rejects.read_text() == 'id,note,qty\n2,b,6.75\n4,short\n5,"never closed,1\n,no id,1\n'
    assert all(f"line {line}:" in caplog.text for line in (8, 10, 11, 12))
    assert "Left out 4 rows" in caplog.text

    db.sql(f"COPY t FROM ? (REJECTS '{rejects}')", [save("id\n9\n")])
    assert rejects.read_text() == ""
    assert db.load("new", save("a,b\n1,2\n3\n4,5\n"), rejects=rejects).rowcount == 2
    assert (db.sql("FROM new").types, rejects.read_text()) == (["BIGINT"] * 2, "a,b\n3\n")


def test_every_line_of_a_large_file_is_loaded_or_rejected(db, save, tmp_path):
    rng, good, bad = random.Random(0), [], []
    notes = ["plain", '"a,b"', '"say ""hi"""', '"two\nlines"', '5" nail', '""', "", ' "x" ', "é"]
    lines = ["id,note,qty"]
    for id_ in range(150_000):
        qty = rng.choice(["x", "1.5", "1,2"]) if rng.random() < 0.002 else "4"
        lines += [f"{id_},{rng.choice(notes)},{qty}", *[""] * (rng.random() < 0.01)]
        (good if qty == "4" else bad).append(id_ if qty == "4" else lines[-1] or lines[-2])
    db.sql(TABLE)
    db.load("t", save("\n".join(lines)), rejects=tmp_path / "bad.csv")
    assert db.sql("SELECT list(id ORDER BY rowid) FROM t").fetchone() == (good,)
    assert (tmp_path / "bad.csv").read_text() == "\n".join(["id,note,qty", *bad, ""])


def test_json_lines(db, save, tmp_path):
    db.sql(TABLE)
    good, bad = '{"id": 1}\n\n{"id": 4}\n', ['{"id": 2, "qty": 0.5}\n', '{"id": \n', "[3]\n"]
    for line, cause in zip(bad, ["Column \"qty\".*'0.5'", "not a JSON", "not a JSON"], strict=True):
        with pytest.raises(skipstone.DataError, match=f"line 4: .*{cause}"):
            db.load("t", save(good + line, "rows.jsonl"))
    db.load("t", save("".join(bad) + good, "rows.jsonl"), rejects=tmp_path / "bad")
    assert db.sql("SELECT id FROM t").fetchall() == [(1,), (4,)]
    assert (tmp_path / "bad").read_text() == "".join(bad)


def test_formats_with_no_lines(db, save, tmp_path):
    rows = [{"id": 1, "qty": 2.0}, {"id": 2, "qty": 2.5}]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    db.sql(TABLE)
    for path in (tmp_path / "rows.parquet", save(json.dumps(rows, indent=1), "rows.json")):
        with pytest.raises(skipstone.DataError, match=r"row 2: Column \"qty\".*'2\.5'"):
            db.load("t", path)
        assert db.load("t", path, rejects=tmp_path / "bad").rowcount == 1
        assert json.loads((tmp_path / "bad").read_text())["id"] == 2


def test_rejects_never_cost_a_file_or_a_row(db, save, tmp_path, lake):
    db.sql(TABLE)
    path = save(MESSY)
    with pytest.raises(skipstone.OperationalError, match="is to be loaded"):
        db.load("t", path, rejects=path)
    with pytest.raises(skipstone.OperationalError, match="Cannot write"):
        db.load("t", path, rejects=tmp_path / "absent" / "bad.csv")
    assert (path.read_bytes(), db.sql("FROM t").fetchall()) == (MESSY.encode(), [])
    assert not list(lake.glob("spill-*"))


@pytest.mark.parametrize("columns", ["", "(id, name, n)"])
def test_a_null_that_the_stored_row_fills_is_not_rejected(db, save, tmp_path, columns):
    db.sql(
        "CREATE TABLE merged (id INT PRIMARY KEY, name TEXT NOT NULL, n INT) "
        "WITH (merge_engine = 'partial-update'); INSERT INTO merged VALUES (1, 'tea', 5)"
    )
    path = save("id,name,n\n1,,6\n")
    db.sql(f"COPY merged {columns} FROM '{path}' (rejects '{tmp_path}/bad.csv')")
    assert db.sql("FROM merged").fetchall() == [(1, "tea", 6)]
