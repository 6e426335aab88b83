"""The loader reads folders, file patterns, compressed files and other encodings."""

import bz2
import datetime as dt
import gzip
import io
import lzma
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import skipstone


def _parquet(n):
    pq.write_table(pa.table({"n": [n], "file_index": [5]}), sink := io.BytesIO())
    return sink.getvalue()


def _zip(data):
    with zipfile.ZipFile(sink := io.BytesIO(), "w") as archive:
        archive.writestr("rows", data)
    return sink.getvalue()


FILES = {
    "csv": lambda n: b"n,file_index\n%d,5\n" % n,
    "tsv": lambda n: b"n\tfile_index\n%d\t5\n" % n,
    "json": lambda n: b'[{"n": %d, "file_index": 5}]' % n,
    "jsonl": lambda n: b'\xef\xbb\xbf{"n": %d, "file_index": 5}\r\n' % n,
    "parquet": _parquet,
}
PACKERS = {
    ".gz": gzip.compress,
    ".zst": lambda data: pa.compress(data, "zstd", asbytes=True),
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zip": _zip,
}


@pytest.mark.parametrize("form", FILES)
def test_compressed_files_with_or_without_an_extension(db, save, form, lake):
    paths = [
        save(pack(FILES[form](1)), name)
        for ending, pack in PACKERS.items()
        for name in (f"rows.{form}{ending}", f"part{ending[1:]}")
    ]
    db.load("t", *paths)
    assert db.sql("FROM t").fetchall() == [(1, 5)] * len(paths)
    assert db.sql(f"FROM '{paths[-2]}'").fetchall() == [(1, 5)]
    assert not list(lake.glob("spill-*"))


@pytest.mark.parametrize("form", FILES)
def test_folders_with_partitions(db, save, tmp_path, form):
    root = "run=7/sales"
    save(FILES[form](1), f"{root}/day=2024-01-31/zip=00501/n=9/a.{form}")
    save(FILES[form](2), f"{root}/day=__HIVE_DEFAULT_PARTITION__/zip=a%2Fb/n=9/part.1")
    for name in ("_SUCCESS", ".a.crc", "README.md", f"_temporary/a.{form}"):
        save("not data", f"{root}/{name}")
    save("", f"{root}/unwritten.{form}")
    rows = [(1, 5, dt.date(2024, 1, 31), "00501"), (2, 5, None, "a/b")]
    for _ in range(2):
        db.load("t", tmp_path / root)
    assert db.sql("FROM t").columns == ["n", "file_index", "day", "zip"]
    assert db.sql("FROM t").fetchall() == rows * 2
    for name in (f"{root}/", f"{root}/day=*/*/*/[ap]*"):
        assert db.sql(f"FROM '{tmp_path / name}'").fetchall() == rows
    assert db.sql(f"FROM '{tmp_path / root}/day=2024-01-31'").fetchall() == rows[:1]


def test_other_encodings(db, save):
    for encoding in ("cp1252", "utf-16-le", "shift_jis"):
        text = "日本" if encoding == "shift_jis" else "€ “é”"
        for name, content in {"a.csv": f"s\n{text}\n", "a.json": f'{{"s": "{text}"}}'}.items():
            path = save(content.encode(encoding), name)
            with pytest.raises(skipstone.DataError, match="--encoding"):
                db.load("t", path)
            db.load("t", path, encoding=encoding)
            assert db.sql("DELETE FROM t RETURNING s").fetchall() == [(text,)]


def test_what_cannot_be_loaded(db, save, tmp_path):
    save("{}", "delta/_delta_log/0.json")
    for paths, message in [
        ([tmp_path / "delta"], "CREATE EXTERNAL TABLE"),
        ([save("", "delta/p=1/a.parquet").parent], "CREATE EXTERNAL TABLE"),
        ([tmp_path / "delta" / "*.parquet"], "CREATE EXTERNAL TABLE"),
        ([save("a\n1\n"), save("{}", "rows.json")], "one format"),
        ([save(gzip.compress(b"a\n" + b"1\n" * 9999)[:-20], "cut.csv.gz")], "cut.csv.gz"),
        ([save("no parquet", "rows.parquet")], "rows.parquet"),
        ([tmp_path / "*.absent"], "No file matches"),
    ]:
        with pytest.raises(skipstone.Error, match=message):
            db.load("t", *paths)
    assert db.sql("SHOW TABLES").fetchall() == []
