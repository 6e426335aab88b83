"""A reader of lakes that shares no code with Skipstone.

It uses only what docs/internals/storage-format.md says, so the tests that use it show that the page
is correct and complete.
"""

import base64
import itertools
import json
import sqlite3
import struct
import tempfile
import zlib
from pathlib import Path

import duckdb
import pyarrow as pa
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from pyroaring import BitMap64
from xxhash import xxh3_64_intdigest

FORMAT_VERSION = 2
NONCE, TAG, PAGE, TRAILER = 12, 16, 32 * 1024, 80


class Reader:
    """Reads the default account of a lake in a folder. `account` opens the others.

    Args:
        root_key: The bytes of the root encryption key, if the lake is encrypted.
    """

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
        self.format_version = lake["format_version"]
        versions = "lake" if self.format_version == 1 else "commits"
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
        key = self.root_key and decrypt(self.root_key, row["wrapped"], f"account {row['id']}")
        return Reader(self.folder / "accounts" / row["id"], key)

    def rows(self, name, version=None, copy=None):
        """Return the live rows of the table `schema.name`, as a DuckDB relation.

        The relation is valid until the next call.

        Args:
            copy: The name of a copy to read, with its tail, instead of the table's own layout.
        """
        version = self.version if version is None else version
        table = self._table(version, name)
        horizons = self.catalog.execute("SELECT * FROM horizons WHERE owner_id = ?", [table["id"]])
        if any(version < horizon["version"] for horizon in horizons):
            raise ValueError(f"version {version} of {name} has been vacuumed")
        if table["external"]:
            raise ValueError(f"{name} is at {table['external']['location']}")

        columns, sources, watermark = table["columns"], [], 0
        stored = self._checkpoint(table["id"], version)
        cubes = self._metadata_entries("cubes", stored, table["id"])
        if copy:
            index = self._index(version, table, copy)
            if index["include"] is not None:
                included = {*index["include"], *(key["column_id"] for key in index["keys"])}
                columns = [column for column in columns if column["id"] in included]
            for cube in sorted(cubes, key=lambda cube: cube["first_row"]):
                is_next = cube["layout_id"] == index["id"] and cube["first_row"] == watermark
                if is_next and stored == version:
                    sources += self._cube(cube, columns)
                    watermark = cube["end_row"]
        own = [c for c in cubes if c["layout_id"] == table["id"] and c["end_row"] > watermark]
        own += self._undo_entries("cubes", table["id"], version, stored)
        tail = [
            *(source for cube in own for source in self._cube(cube, columns)),
            *(
                self._log_entry(entry, columns)
                for entry in self._metadata_entries("log", stored, table["id"])
            ),
        ]
        sources += (f"FROM ({source}) WHERE _row_id >= {watermark}" for source in tail)
        sources.append(f"SELECT {select_list(columns, lambda _: None)}, 0 AS _row_id WHERE false")

        deleted = BitMap64()
        for vector in self._metadata_entries("deaths", stored, table["id"]):
            deleted |= BitMap64.deserialize(checked(vector["body"], vector["checksum"]))
        for vector in self._undo_entries("deaths", table["id"], version, stored):
            deleted -= BitMap64.deserialize(checked(vector["body"], vector["checksum"]))
        is_older = "true" if stored == version else f"_row_id < {self._next_row(table, version)}"
        ids = self._register(pa.table({"id": pa.array(list(deleted), pa.int64())}))
        rows = " UNION ALL ".join(f"({source})" for source in sources)
        self.duck.execute(
            f"""CREATE OR REPLACE TABLE live AS
                SELECT * EXCLUDE (_row_id) FROM ({rows})
                WHERE _row_id NOT IN (FROM {ids}) AND {is_older}"""
        ).fetchall()
        return self.duck.sql("FROM live")

    def copies(self, name, version=None):
        """Return the names of the table's indexes that are copies, not summaries."""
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
            for row in self._metadata_entries("definitions", version, owner_id)
            if row["kind"] == kind
        ]

    def _metadata_entries(self, table, version, owner_id):
        """Return the decrypted rows of a catalog table that are current at the version."""
        rows = self.catalog.execute(
            f"""SELECT * FROM {table} WHERE added <= :v AND (removed IS NULL OR removed > :v)
                AND (:owner IS NULL OR owner_id = :owner)""",
            {"v": version, "owner": owner_id},
        )
        return [self._decrypted(row) for row in rows]

    def _checkpoint(self, table_id, version):
        """Return the version whose entries stand for this one: a later one, or itself."""
        query = "SELECT * FROM checkpoints WHERE owner_id = ? ORDER BY version"
        for row in self.catalog.execute(query, [table_id]) if self.format_version > 1 else ():
            if row["first_version"] <= version < row["version"]:
                version = row["version"]
        return version

    def _undo_entries(self, table, owner_id, version, checkpoint):
        rows = self.catalog.execute(
            f"""SELECT * FROM {table}
                WHERE owner_id = ? AND added = removed AND added > ? AND added <= ?""",
            [owner_id, version, checkpoint],
        )
        return [self._decrypted(row) for row in rows]

    def _next_row(self, table, version):
        query = "SELECT * FROM history WHERE owner_id = ? AND version <= ? ORDER BY version DESC"
        return self.catalog.execute(query, [table["id"], version]).fetchone()["next_row"]

    def _cube(self, cube, columns):
        """Yield a query for each file of the cube."""
        if not cube["rows"]:
            return
        [folder] = self.catalog.execute("SELECT * FROM folders WHERE id = ?", [cube["id"]])
        stream = self._decrypted(folder)["manifest"]
        stream = stream or self._file(f"data/{cube['id']}/manifest.arrows")
        [manifest] = pa.ipc.open_stream(stream).read_all().to_pylist()
        statistics, first_row = json.loads(cube["extents"]), cube["first_row"]
        values = select_list(
            columns, lambda c: str(c["id"]) in statistics and quote(c["stored_name"])
        )
        files = (manifest[f"file_{field}"] for field in ("paths", "rows", "checksums"))
        tails = manifest.get("file_tails") or [0] * len(manifest["file_paths"])
        if "file_tails" in manifest:
            checked(stream[:-4], int.from_bytes(stream[-4:], "little"))
        for path, rows, checksum, tail in zip(*files, tails, strict=True):
            plain = Path(self.plain_files.name, path.replace("/", "-"))
            plain.write_bytes(checked_parquet(self._file(path), tail, checksum))
            row_id = "_row_id" if cube["stores_ids"] else f"{first_row} + file_row_number"
            yield f"SELECT {values}, {row_id} AS _row_id FROM read_parquet({literal(str(plain))})"
            first_row += rows

    def _log_entry(self, entry, columns):
        """Return a query for the rows of a log entry."""
        stream = entry["body"] or self._file(f"data/{entry['folder_id']}/log.arrows")
        rows = pa.ipc.open_stream(checked(stream, entry["checksum"])).read_all()
        row_ids = pa.array(range(entry["first_row"], entry["end_row"]), pa.int64())
        name = self._register(rows.append_column("_row_id", row_ids))
        present = set(rows.column_names)
        values = select_list(columns, lambda c: str(c["id"]) in present and f'"{c["id"]}"')
        return f"SELECT {values}, _row_id FROM {name}"

    def _register(self, rows):
        self.duck.register(name := f"rows_{next(self.numbers)}", rows)
        return name

    def _key(self, key_id):
        """Return an encryption key, unwrapped through its parents up to the root key."""
        [row] = self.catalog.execute("SELECT * FROM keys WHERE id = ?", [key_id])
        parent = self._key(row["parent_id"]) if row["parent_id"] else self.root_key
        return decrypt(parent, row["wrapped"], f"{self.uuid} {key_id}")

    def _decrypted(self, row):
        """Return a catalog row as a dict, with its encrypted fields filled in."""
        row = dict(row)
        if "row_checksum" in row:
            checked(row_bytes(row), row["row_checksum"])
        if row["sealed"] is None:
            return row
        context = f"{row.get('owner_id', '')} {row['id'] if 'id' in row else row['first_row']}"
        head, _, rest = decrypt(self._key(row["key_id"]), row["sealed"], context).partition(b"\0")
        values, binary_names = json.loads(head)
        return row | values | dict.fromkeys(binary_names, rest)

    def _file(self, path):
        """Return the decrypted bytes of a file of the lake."""
        data = (self.folder / path).read_bytes()
        if not self.is_encrypted:
            return data
        data, trailer = data[:-TRAILER], data[-TRAILER:]
        if not trailer.endswith(b"SKE1"):
            raise ValueError(f"{path} is not encrypted")
        pages = [data[at : at + PAGE + TAG] for at in range(0, len(data), PAGE + TAG)]
        context = f"{self.uuid} {path} {len(data) - TAG * len(pages)}"
        cipher = AESGCM(decrypt(self._key(trailer[:16].hex()), trailer[16:-4], context))
        return b"".join(
            cipher.decrypt(number.to_bytes(NONCE, "big"), page, path.encode())
            for number, page in enumerate(pages)
        )


def read_key_file(path):
    return base64.b64decode(Path(path).read_text())


def decrypt(key, ciphertext, context):
    return AESGCM(key).decrypt(ciphertext[:NONCE], ciphertext[NONCE:], context.encode())


def checked(data, checksum):
    if zlib.crc32(data) != checksum:
        raise ValueError("a checksum does not match")
    return data


def checked_parquet(data, tail, checksum):
    """Return a data file, if its tail and all the pages before that have their checksums."""
    checked(data[tail:], checksum)
    if tail:
        end = len(data) - 8 - int.from_bytes(data[-8:-4], "little")
        columns, offsets = struct.unpack_from("<qq", data, end - 16)
        pages = [data[at : min(at + PAGE, tail)] for at in range(0, tail, PAGE)]
        first = end - 8 * (2 + offsets + columns + len(pages))
        if struct.unpack_from(f"<{len(pages)}Q", data, first) != tuple(
            map(xxh3_64_intdigest, pages)
        ):
            raise ValueError("the hash of a page does not match")
    return data


def row_bytes(row):
    """Return the bytes of which a catalog row's checksum is taken."""
    left_out = ("row_checksum", "removed", "key_id", "sealed")
    return b"\0".join(tagged(value) for name, value in row.items() if name not in left_out)


def tagged(value):
    if isinstance(value, int):
        return b"i%d" % value
    if isinstance(value, str):
        return b"t" + value.encode()
    return b"n" if value is None else b"b" + value


def quote(name):
    return '"' + name.replace('"', '""') + '"'


def literal(text):
    return "'" + text.replace("'", "''") + "'"


def select_list(columns, stored_as):
    """Return a SELECT list that gives each column its declared name and type.

    Args:
        stored_as: Gives a column's name in the source. It gives a false value if the source is
            older than the column, which then gets its fill value.
    """

    def value(column):
        stored, type_ = stored_as(column), column["type"]
        sql = decoded(stored, type_) if stored else column["fill"] or "NULL"
        return f"CAST({sql} AS {type_['text']}) AS {quote(column['name'])}"

    return ", ".join(map(value, columns))


def needs_decoding(type_):
    """Whether a cast alone cannot make a value of this type from its stored form."""
    if type_["id"] in ("list", "array", "map", "struct"):
        return not type_["children"] or any(needs_decoding(child) for _, child in type_["children"])
    return type_["id"] in ("uhugeint", "hugeint", "interval", "geometry", "null", "tuple", "union")


def decoded(stored, type_, depth=0):
    """Return SQL for a value that casts to `type_`, given SQL for its stored form."""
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
