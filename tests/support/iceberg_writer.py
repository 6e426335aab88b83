"""Commits to an Iceberg table what PyIceberg cannot write: delete files and deletion vectors."""

import json
import struct
import uuid
import zlib
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from pyiceberg import manifest as spec
from pyiceberg.avro.file import AvroOutputFile
from pyiceberg.typedef import Record
from pyroaring import BitMap


def delete_file(folder, positions, content=1, **options):
    """Write a position delete file, and return its manifest entry.

    Args:
        positions: The deleted row positions, by the path of their data file.
        content: Iceberg's content type: 1 for position deletes, 2 for equality deletes.
        options: For PyArrow's Parquet writer.
    """
    rows = [{"file_path": path, "pos": at} for path, some in positions.items() for at in some]
    rows = pa.Table.from_pylist(rows, pa.schema({"file_path": pa.string(), "pos": pa.int64()}))
    pq.write_table(rows, path := folder / f"{uuid.uuid4()}.parquet", **options)
    return {"content": content, "file_path": str(path), "file_format": "PARQUET"}


def vector_body(positions):
    """Serialize a deletion vector as Iceberg's Java library does.

    It has runs, and a 32-bit bitmap for every key up to the last one used.
    """
    keys = range(max(positions, default=-1) // 2**32 + 1)
    body = bytes.fromhex("d1d33964") + struct.pack("<Q", len(keys))
    for key in keys:
        bitmap = BitMap(at % 2**32 for at in positions if at // 2**32 == key)
        bitmap.run_optimize()
        body += struct.pack("<I", key) + bitmap.serialize()
    return body


def framed(body):
    """Return a deletion vector's bytes between their length and their checksum."""
    return struct.pack(f">I{len(body)}sI", len(body), body, zlib.crc32(body))


def vectors(folder, positions):
    """Write one Puffin file of deletion vectors, and return a manifest entry for each.

    Args:
        positions: The deleted row positions, by the path of their data file.
    """
    path, data, entries, blobs = folder / f"{uuid.uuid4()}.puffin", b"PFA1", [], []
    for data_file, some in positions.items():
        blob = framed(vector_body(some))
        entries.append({
            "content": 1, "file_path": str(path), "file_format": "PUFFIN",
            "referenced_data_file": data_file, "content_offset": len(data),
            "content_size_in_bytes": len(blob),
        })  # fmt: skip
        blobs.append({
            "type": "deletion-vector-v1", "fields": [], "snapshot-id": -1, "sequence-number": -1,
            "offset": len(data), "length": len(blob),
            "properties": {"referenced-data-file": data_file},
        })  # fmt: skip
        data += blob
    footer = json.dumps({"blobs": blobs}).encode()
    path.write_bytes(data + b"PFA1" + footer + struct.pack("<II", len(footer), 0) + b"PFA1")
    return entries


def commit_deletes(table, files, number=99, version=3):
    """Point the version hint at the table's current snapshot, plus just these deletes.

    Args:
        table: A PyIceberg table.
        files: Entries from `delete_file` or `vectors`. An entry may also have a `partition`, a
            `status`, and a `sequence_number` of its own.
        number: The manifest's sequence number, which the other entries inherit.
        version: Iceberg's format version.
    """
    folder, name = Path(table.location().removeprefix("file://"), "metadata"), uuid.uuid4().hex
    snapshot = table.current_snapshot()
    manifests = snapshot.manifests(table.io)
    if files:
        file_type = spec.data_file_with_partition(
            table.spec().partition_type(table.schema()), version
        )
        schema = spec.manifest_entry_schema_with_data_file(version, file_type)
        output = table.io.new_output(path := f"{folder}/{name}.avro")
        with AvroOutputFile(output, schema, "manifest_entry") as writer:
            for file in files:
                file = {"partition": Record(), "record_count": 1, "file_size_in_bytes": 1} | file
                record = Record(*(file.get(field.name) for field in file_type.fields))
                own = file.get("sequence_number")
                status = (
                    spec.ManifestEntryStatus.EXISTING if own else spec.ManifestEntryStatus.ADDED
                )
                entry = Record(file.get("status", status), snapshot.snapshot_id, own, own, record)
                writer.write_block([entry])
        listed = spec.ManifestFile(*(manifests[0][at] for at in range(len(manifests[0]))))
        listed[0], listed[2], listed[3] = path, table.spec().spec_id, spec.ManifestContent.DELETES
        listed[4] = listed[5] = number
        manifests = [listed, *manifests]
    output = table.io.new_output(path := f"{folder}/snap-{name}.avro")
    with spec.write_manifest_list(2, output, snapshot.snapshot_id, None, 99, "null") as writer:
        writer.add_manifests(manifests)
    metadata = json.loads(table.metadata.model_dump_json())
    metadata |= {"format-version": version, "next-row-id": 0}
    metadata["snapshots"][-1]["manifest-list"] = path
    (folder / f"{name}.metadata.json").write_text(json.dumps(metadata))
    (folder / "version-hint.text").write_text(name)
