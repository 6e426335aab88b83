"""A reader of lakes that shares no code with Skipstone.

It knows only docs/internals/storage-format.md.
"""

import base64
import itertools
import json
import sqlite3
import tempfile
import zlib
from pathlib import Path

import duckdb
import pyarrow as pa
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from pyroaring import BitMap64

FORMAT_VERSION = 2
NONCE, TAG, BLOCK, TRAILER = 12, 16, 32 * 1024, 80


class Reader:
    """Reads the default account of a lake in a folder; `account` gives the others."""

    def __init__(self, folder, root_key=None):
        self.folder, self.root_key = Path(folder), root_key
        marker = json.loads((self.folder / "skipstone.json").read_text())
        self.catalog = sqlite3.connect(self.folder / "skipstone.db")
        self.catalog.row_factory = sqlite3.Row
        [lake] = self.catalog.execute("SELECT * FROM lake")
        self.uuid = lake["uuid"]
        if marker["uuid"] != self.uuid or lake["format_version"] > FORMAT_VERSION:
            self.catalog.close()
            raise ValueError(f"{folder} is not a lake of format {FORMAT_VERSION}")
        versions = "lake" if lake["format_version"] == 1 else "commits"
        [(self.version,)] = self.catalog.execute(f"SELECT max(version) FROM {versions}")
        self.is_encrypted = marker["is_encrypted"]
        self.duck = duckdb.connect(config={"autoinstall_known_extensions": False, "threads": 1})
        self.duck.execute("SET TimeZone = 'UTC'")
        self.plain_files, self.numbers = tempfile.TemporaryDirectory(), itertools.count()

    def close(self):
        self.catalog.close()
        self.duck.close()
        self.plain_files.cleanup()

    def account(self, name):
        [row] = self.catalog.execute("SELECT * FROM accounts WHERE name = ?", [name])
        key = self.root_key and unseal(self.root_key, row["wrapped"], f"account {row['id']}")
        return Reader(self.folder / "accounts" / row["id"], key)

    def rows(self, name, version=None, copy=None):
        """The table `schema.name`, from its own cubes or a copy's. It holds until the next call."""
        version = self.version if version is None else version
        table = self._table(version, name)
        horizons = self.catalog.execute("SELECT * FROM horizons WHERE owner_id = ?", [table["id"]])
        if any(version < horizon["version"] for horizon in horizons):
            raise ValueError(f"version {version} of {name} has been vacuumed")
        if table["external"]:
            raise ValueError(f"{name} is at {table['external']['location']}")

        columns, sources, watermark = table["columns"], [], 0
        cubes = self._parts("cubes", version, table["id"])
        if copy:
            index = self._index(version, table, copy)
            if index["include"] is not None:
                held = {*index["include"], *(key["column_id"] for key in index["keys"])}
                columns = [column for column in columns if column["id"] in held]
            for cube in (cube for cube in cubes if cube["layout_id"] == index["id"]):
                sources += self._cube(cube, columns)
                watermark = max(watermark, cube["end_row"])
        own = (c for c in cubes if c["layout_id"] == table["id"] and c["end_row"] > watermark)
        tail = [
            *(source for cube in own for source in self._cube(cube, columns)),
            *(self._entry(entry, columns) for entry in self._parts("log", version, table["id"])),
        ]
        sources += (f"FROM ({source}) WHERE _row_id >= {watermark}" for source in tail)
        sources.append(f"SELECT {select_list(columns, lambda _: None)}, 0 AS _row_id WHERE false")

        dead = BitMap64()
        for deaths in self._parts("deaths", version, table["id"]):
            dead |= BitMap64.deserialize(checked(deaths["body"], deaths["checksum"]))
        dead_ids = self._register(pa.table({"id": pa.array(list(dead), pa.int64())}))
        rows = " UNION ALL ".join(f"({source})" for source in sources)
        self.duck.execute(
            f"""CREATE OR REPLACE TABLE live AS
                SELECT * EXCLUDE (_row_id) FROM ({rows}) WHERE _row_id NOT IN (FROM {dead_ids})"""
        ).fetchall()
        return self.duck.sql("FROM live")

    def copies(self, name, version=None):
        version = self.version if version is None else version
        table = self._table(version, name)
        indexes = self._definitions(version, "index", table["id"])
        return [index["name"] for index in indexes if not index["is_summary"]]

    def _table(self, version, name):
        tables = self._definitions(version, "table")
        [found] = (table for table in tables if f"{table['schema']}.{table['name']}" == name)
        return found

    def _index(self, version, table, name):
        indexes = self._definitions(version, "index", table["id"])
        [found] = (index for index in indexes if index["name"] == name)
        return found

    def _definitions(self, version, kind, owner_id=None):
        return [
            json.loads(row["body"]) | {"id": row["id"]}
            for row in self._parts("definitions", version, owner_id)
            if row["kind"] == kind
        ]

    def _parts(self, table, version, owner_id):
        rows = self.catalog.execute(
            f"""SELECT * FROM {table} WHERE added <= :v AND (removed IS NULL OR removed > :v)
                AND (:owner IS NULL OR owner_id = :owner)""",
            {"v": version, "owner": owner_id},
        )
        return [self._opened(row) for row in rows]

    def _cube(self, cube, columns):
        """A query for each of its files."""
        if not cube["rows"]:
            return
        [folder] = self.catalog.execute("SELECT * FROM folders WHERE id = ?", [cube["id"]])
        stream = self._opened(folder)["manifest"]
        stream = stream or self._file(f"data/{cube['id']}/manifest.arrows")
        [manifest] = pa.ipc.open_stream(stream).read_all().to_pylist()
        extents, first_row = json.loads(cube["extents"]), cube["first_row"]
        values = select_list(columns, lambda c: str(c["id"]) in extents and quote(c["stored_name"]))
        files = (manifest[f"file_{field}"] for field in ("paths", "rows", "checksums"))
        for path, rows, checksum in zip(*files, strict=True):
            plain = Path(self.plain_files.name, path.replace("/", "-"))
            plain.write_bytes(checked(self._file(path), checksum))
            row_id = "_row_id" if cube["stores_ids"] else f"{first_row} + file_row_number"
            yield f"SELECT {values}, {row_id} AS _row_id FROM read_parquet({literal(str(plain))})"
            first_row += rows

    def _entry(self, entry, columns):
        stream = entry["body"] or self._file(f"data/{entry['folder_id']}/log.arrows")
        rows = pa.ipc.open_stream(checked(stream, entry["checksum"])).read_all()
        row_ids = pa.array(range(entry["first_row"], entry["end_row"]), pa.int64())
        name = self._register(rows.append_column("_row_id", row_ids))
        held = set(rows.column_names)
        values = select_list(columns, lambda c: str(c["id"]) in held and f'"{c["id"]}"')
        return f"SELECT {values}, _row_id FROM {name}"

    def _register(self, rows):
        self.duck.register(name := f"rows_{next(self.numbers)}", rows)
        return name

    def _key(self, key_id):
        [row] = self.catalog.execute("SELECT * FROM keys WHERE id = ?", [key_id])
        parent = self._key(row["parent_id"]) if row["parent_id"] else self.root_key
        return unseal(parent, row["wrapped"], f"{self.uuid} {key_id}")

    def _opened(self, row):
        row = dict(row)
        if row["sealed"] is None:
            return row
        context = f"{row.get('owner_id', '')} {row['id'] if 'id' in row else row['first_row']}"
        head, _, rest = unseal(self._key(row["key_id"]), row["sealed"], context).partition(b"\0")
        values, binary_names = json.loads(head)
        return row | values | dict.fromkeys(binary_names, rest)

    def _file(self, path):
        data = (self.folder / path).read_bytes()
        if not self.is_encrypted:
            return data
        data, trailer = data[:-TRAILER], data[-TRAILER:]
        if not trailer.endswith(b"SKE1"):
            raise ValueError(f"{path} is not encrypted")
        blocks = [data[at : at + BLOCK + TAG] for at in range(0, len(data), BLOCK + TAG)]
        context = f"{self.uuid} {path} {len(data) - TAG * len(blocks)}"
        cipher = AESGCM(unseal(self._key(trailer[:16].hex()), trailer[16:-4], context))
        return b"".join(
            cipher.decrypt(number.to_bytes(NONCE, "big"), block, path.encode())
            for number, block in enumerate(blocks)
        )


def read_key_file(path):
    return base64.b64decode(Path(path).read_text())


def unseal(key, sealed, context):
    return AESGCM(key).decrypt(sealed[:NONCE], sealed[NONCE:], context.encode())


def checked(data, checksum):
    if zlib.crc32(data) != checksum:
        raise ValueError("a checksum does not match")
    return data


def quote(name):
    return '"' + name.replace('"', '""') + '"'


def literal(text):
    return "'" + text.replace("'", "''") + "'"


def select_list(columns, stored_as):
    """`stored_as` names a column in the source, unless that is older than the column."""

    def value(column):
        stored, type_ = stored_as(column), column["type"]
        sql = decoded(stored, type_) if stored else column["fill"] or "NULL"
        return f"CAST({sql} AS {type_['text']}) AS {quote(column['name'])}"

    return ", ".join(map(value, columns))


def needs_decoding(type_):
    """A cast alone makes the others from their stored forms."""
    if type_["id"] in ("list", "array", "map", "struct"):
        return not type_["children"] or any(needs_decoding(child) for _, child in type_["children"])
    return type_["id"] in ("uhugeint", "hugeint", "interval", "geometry", "null", "tuple", "union")


def decoded(stored, type_, depth=0):
    """SQL for a value that casts to `type_`, from its stored form."""
    if not needs_decoding(type_):
        return stored
    children, item = type_["children"], f"item_{depth}"

    def part(sql, child):
        return f"CAST({decoded(sql, child, depth + 1)} AS {child['text']})"

    def unless_null(sql):
        return f"CASE WHEN {stored} IS NOT NULL THEN {sql} END"

    match type_["id"]:
        case "uhugeint" | "hugeint":
            digits = f"replace({stored}::VARCHAR, '-', '')"
            high, low = (f"('0x' || {digits}[{at}:{at + 15}])::UBIGINT" for at in (1, 17))
            wide, offset = type_["text"], 2**63 if type_["id"] == "hugeint" else 0
            return f"(({high}::{wide} - {offset}::{wide}) * {2**64}::{wide} + {low}::{wide})"
        case "interval":
            units = ("months", "days", "microseconds")
            return "(" + " + ".join(f"to_{unit}({stored}.{unit})" for unit in units) + ")"
        case "geometry":
            return f"ST_GeomFromWKB({stored})"
        case "null":
            return "NULL"
        case "list" | "array":
            return f"list_transform({stored}, lambda {item}: {part(item, children[0][1])})"
        case "map":
            key, value = (part(f"{item}.{name}", child) for name, child in children)
            pairs = f"list_transform(map_entries({stored}), lambda {item}: ({key}, {value}))"
            return f"map_from_entries({pairs})"
        case "struct" | "tuple" if not children:
            return unless_null("{}" if type_["id"] == "struct" else "row()")
        case "struct" | "tuple":
            fields = (
                part(f"{stored}.{quote(name) if type_['id'] == 'struct' else f'_{at}'}", child)
                for at, (name, child) in enumerate(children)
            )
            return unless_null(f"row({', '.join(fields)})")
        case "union":
            members = (
                f"WHEN {at} THEN union_value({quote(name)} := {part(f'{stored}._{at}', child)})"
                f"::{type_['text']}"
                for at, (name, child) in enumerate(children)
            )
            return f"CASE {stored}.tag {' '.join(members)} END"
