"""Position deletes and deletion vectors remove the rows that Iceberg and Delta say they do."""

import base64
import math
import random
import string
import uuid
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake
from iceberg_writer import commit_deletes, delete_file, framed, vector_body, vectors
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.manifest import ManifestEntryStatus
from pyiceberg.typedef import Record
from seeds import seeds
from test_external import INDEXES, agree, rows
from test_external_sources import edit_log

import skipstone


@pytest.fixture
def new_table(tmp_path):
    uri, warehouse = f"sqlite:///{tmp_path}/c.db", (tmp_path / "source").as_uri()
    with SqlCatalog("c", uri=uri, warehouse=warehouse) as catalog:
        catalog.create_namespace("n")
        yield lambda schema, **properties: catalog.create_table(
            "n.t", schema, properties=properties
        )


def files_of(table):
    return [task.file for task in table.scan().plan_files()]


def ids_of(db, table, deletes, **options):
    commit_deletes(table, deletes, **options)
    db.sql(f"CREATE EXTERNAL TABLE IF NOT EXISTS e FROM '{table.location()}'")
    return [id_ for (id_,) in db.sql("SELECT id FROM e ORDER BY id")]


def random_deletes(rng, folder, files, version):
    """Write random deletes, and return their manifest entries and the ids that remain.

    `files` has a (path, partition, sequence number, ids) for each data file.
    """
    entries, kept, vectored = [], [], {}
    for path, partition, number, ids in files:
        gone = set()
        for is_vector in [False] * rng.randrange(3) + [True] * (version == 3) * rng.randrange(2):
            some = sorted(rng.sample(range(len(ids)), rng.choice([1, len(ids) // 2, len(ids)])))
            own = rng.choice([None, number + 1, max(number, 1), max(number - 1, 1)])
            status = {"status": ManifestEntryStatus.DELETED} if rng.random() < 0.2 else {}
            entry = {"partition": partition, "sequence_number": own} | status
            if is_vector:
                vectored[path] = some, entry
            else:
                positions = {path: some, "/compacted.parquet": [0]}
                entries.append(delete_file(folder, positions, row_group_size=100) | entry)
            if not status and (own is None or own >= number):
                gone = set(some) if is_vector else gone | set(some)
        kept += (id_ for at, id_ in enumerate(ids) if at not in gone)
    puffin = vectors(folder, {path: some for path, (some, _) in vectored.items()})
    entries += (each | vectored[each["referenced_data_file"]][1] for each in puffin)
    return rng.sample(entries, len(entries)), kept


@pytest.mark.parametrize("seed", seeds(2, quick=0))
def test_deletes_in_a_table_that_is_upgraded_from_version_1(twins, new_table, tmp_path, seed):
    db, rng, numbers, batch = twins.db, random.Random(seed), {}, 1200
    settings = {"format-version": "1", "write.parquet.row-group-limit": "100"}
    table = new_table(rows(0, 1).schema, **settings)
    with table.update_spec() as spec:
        spec.add_identity("p")
    for step, version in enumerate([1, 2, 2, 3, 3]):
        if step == 1:
            table.transaction().upgrade_table_version(2).commit_transaction()
        table.append(rows(step * batch, batch))
        files = []
        for file in files_of(table):
            number = numbers.setdefault(file.file_path, table.metadata.last_sequence_number)
            ids = pq.ParquetFile(file.file_path.removeprefix("file://")).read()["id"].to_pylist()
            files.append((file.file_path, file.partition, number, ids))
        files.sort(key=lambda file: file[3])
        deletes, kept = (
            random_deletes(rng, tmp_path, files, version) if step else ([], range(batch))
        )
        commit_deletes(table, deletes, version=version)
        if not step:
            db.sql(f"CREATE EXTERNAL TABLE e FROM '{table.location()}'; {INDEXES}")
        db.sql(f"SET use_indexes = {rng.choice(['true', repr('always')])}")
        agree(twins, expected := rows(0, (step + 1) * batch).take(list(kept)))
        if rng.random() < 0.6:
            db.sql("REFRESH TABLE e")
            agree(twins, expected)
            assert db.check() == []


@pytest.mark.thorough
def test_the_scope_of_a_delete_file(db, new_table, tmp_path):
    data = pa.table({"id": range(4), "p": [0.1, 0.1, math.nan, math.nan]})
    table = new_table(data.schema)
    table.append(data.slice(0, 2))
    table.append(data.slice(2))
    b, a = (file.file_path for file in files_of(table))
    both = delete_file(tmp_path, {a: [0], b: [0]})
    assert ids_of(db, table, [both, delete_file(tmp_path, {})]) == [1, 3]
    assert ids_of(db, table, [both | {"referenced_data_file": b}]) == [0, 1, 3]
    assert ids_of(db, table, [both, *vectors(tmp_path, {a: []})]) == [0, 1, 3]
    [_, second] = vectors(tmp_path, {a: [0], b: [1]})
    assert ids_of(db, table, [second | {"content_offset": None}]) == [0, 1, 2]

    with table.update_spec() as spec:
        spec.add_identity("p")
    with pytest.raises(skipstone.OperationalError, match="in another partition"):
        ids_of(db, table, [both | {"partition": Record(0.1)}])
    table.overwrite(data.slice(0, 2))
    [file] = files_of(table)
    first = delete_file(tmp_path, {file.file_path: [0]})
    assert ids_of(db, table, [first | {"partition": file.partition}]) == [1]
    with pytest.raises(skipstone.OperationalError, match="in another partition"):
        ids_of(db, table, [first | {"partition": Record(math.nan)}])


@pytest.mark.thorough
def test_damaged_deletes_are_named(db, new_table, tmp_path):
    table = new_table(rows(0, 1).schema)
    table.append(rows(0, 10))
    [path] = (file.file_path for file in files_of(table))
    assert len(ids_of(db, table, [])) == 10

    def edited(file, edit):
        (stored := Path(file["file_path"])).write_bytes(edit(stored.read_bytes()))
        return file

    plain = {"compression": "none", "use_dictionary": False, "write_page_checksum": True}
    five, six = (number.to_bytes(8, "little") for number in (5, 6))
    pq.write_table(pa.table({"file_path": [path]}), lacking := tmp_path / "lacking.parquet")
    garbage = framed(vector_body([1])[:-3])
    for file in [
        delete_file(tmp_path, {path: [-1]}),
        delete_file(tmp_path, {path: [1, None]}),
        delete_file(tmp_path, {None: [1]}),
        delete_file(tmp_path, {}) | {"file_path": str(lacking)},
        delete_file(tmp_path, {}) | {"file_path": str(tmp_path / "missing.parquet")},
        edited(delete_file(tmp_path, {path: [1]}), lambda data: data[:-20]),
        edited(delete_file(tmp_path, {path: [1, 5, 9]}, **plain), lambda d: d.replace(five, six)),
        edited(*vectors(tmp_path, {path: [1]}), lambda data: data[:20]),
        edited(*vectors(tmp_path, {path: [1]}), lambda data: data[:-9]) | {"content_offset": None},
        edited(*vectors(tmp_path, {path: [1]}), lambda data: data[:4] + garbage)
        | {"content_size_in_bytes": len(garbage)},
    ]:
        with pytest.raises(skipstone.OperationalError, match=Path(file["file_path"]).name):
            ids_of(db, table, [file])
    far = {path: [2**32 + 1]}
    for file in (delete_file(tmp_path, far), *vectors(tmp_path, far)):
        with pytest.raises(skipstone.OperationalError, match=f"position {2**32 + 1} of"):
            ids_of(db, table, [file])
    pq.write_table(rows(0, 1), twice := tmp_path / "a.parquet")
    for _ in range(2):
        table.add_files([str(twice)], check_duplicate_files=False)
    with pytest.raises(skipstone.OperationalError, match=r"a\.parquet\" twice"):
        ids_of(db, table, [])


def z85(data):
    base85 = string.digits + string.ascii_uppercase + string.ascii_lowercase
    alphabet = string.digits + string.ascii_letters + ".-:+=^!/*?&<>()[]{}@%$#"
    mapping = str.maketrans(base85 + "!#$%&()*+-;<=>?@^_`{|}~", alphabet)
    return base64.b85encode(data, pad=True).decode().translate(mapping)


def test_deltas_vectors_in_each_place_and_with_variant_shredding(db, tmp_path):
    path, settings = tmp_path / "a table", {"delta.enableDeletionVectors": "true"}
    write_deltalake(path, rows(0, 40), partition_by=["p"], configuration=settings)
    name = uuid.UUID(bytes=random.Random(0).randbytes(16))
    bodies = [vector_body(range(0, 10, step)) for step in (2, 3, 4, 5)]
    (path / "ab").mkdir()
    file = path / "ab" / f"deletion_vector_{name}.bin"
    file.write_bytes(data := b"\1" + b"".join(map(framed, bodies)))
    relative = "ab" + z85(name.bytes)
    places = [("u", relative), ("u", relative), ("p", file.as_uri()), ("i", z85(bodies[3]))]
    descriptors = [
        {"storageType": kind, "pathOrInlineDv": text, "sizeInBytes": len(body), "cardinality": n}
        | ({} if kind == "i" else {"offset": data.index(framed(body))})
        for (kind, text), body, n in zip(places, bodies, (5, 4, 3, 2), strict=True)
    ]
    edit_log(path, "add", lambda add: add.update(deletionVector=descriptors.pop()))
    expected = sorted(pa.table(DeltaTable(path).scan())["id"].to_pylist())
    assert len(expected) == 26
    features = ["deletionVectors", "variantType", "variantShredding"]
    for kind in ("readerFeatures", "writerFeatures"):
        edit_log(path, "protocol", lambda p, kind=kind: p.update({kind: features}))
    create = f"CREATE OR REPLACE EXTERNAL TABLE e FROM '{path}'"
    assert db.sql(f"{create}; SELECT list(id ORDER BY id) FROM e").fetchone() == (expected,)
    file.write_bytes(data[:30] + b"\xff" + data[31:])
    with pytest.raises(skipstone.OperationalError, match=f'{name}.bin" is damaged'):
        db.sql(create)
