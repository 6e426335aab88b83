"""Flight SQL's GetSqlInfo and GetXdbcTypeInfo: the server's capabilities and its types."""

from __future__ import annotations

from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

import pyarrow as pa

from skipstone.sql.lexer.size_limits import MAX_STATEMENT_LENGTH
from skipstone.statements.context.transaction_context import TransactionContext

_TEXT, _FLAG, _NUMBER, _CODE, _TEXTS = range(5)  # positions in _KINDS, the members of a union
_KINDS = {
    "string_value": pa.string(),
    "bool_value": pa.bool_(),
    "bigint_value": pa.int64(),
    "int32_bitmask": pa.int32(),
    "string_list": pa.list_(pa.string()),
    "int32_to_int32_list_map": pa.map_(pa.int32(), pa.list_(pa.int32())),
}
_REPEATABLE_READ = 3

# By their numbers in the enum SqlInfo of FlightSql.proto.
_INFO: dict[int, tuple[int, Any]] = {
    0: (_TEXT, "Skipstone"),
    1: (_TEXT, version("skipstone")),
    2: (_TEXT, pa.__version__),
    3: (_FLAG, False),  # read-only
    4: (_FLAG, True),  # SQL
    5: (_FLAG, False),  # Substrait
    8: (_CODE, 1),  # transactions, with no savepoints
    9: (_FLAG, True),  # cancellation
    10: (_FLAG, True),  # ingestion
    11: (_FLAG, True),  # ingestion in a transaction
    500: (_FLAG, False),  # CREATE of catalogs
    501: (_FLAG, True),  # CREATE of schemas
    502: (_FLAG, True),  # CREATE of tables
    503: (_CODE, 1),  # names compare without case
    504: (_TEXT, '"'),  # the quote for names
    505: (_CODE, 1),  # quoted names compare without case
    506: (_FLAG, False),  # all listed tables can be read
    507: (_CODE, 3),  # NULL sorts last
    513: (_TEXT, "\\"),  # the escape in a pattern
    514: (_TEXT, ""),  # more characters for names
    515: (_FLAG, True),  # aliases of columns
    516: (_FLAG, True),  # NULL + 1 is NULL
    518: (_FLAG, True),  # aliases of tables
    519: (_FLAG, False),  # a table's alias must differ from its name
    557: (_NUMBER, MAX_STATEMENT_LENGTH),
    562: (_NUMBER, _REPEATABLE_READ),  # the default isolation level
    563: (_FLAG, True),  # transactions
    564: (_CODE, 1 << _REPEATABLE_READ),  # the supported isolation levels
    565: (_FLAG, False),  # DDL commits
    566: (_FLAG, False),  # DDL is ignored in a transaction
    572: (_FLAG, True),  # batches of updates
    573: (_FLAG, False),  # savepoints
    574: (_FLAG, True),  # named parameters
}
_KEYWORDS = 508

# Each type's name, ODBC number, column size, and the prefix of its literals.
_TYPES = [
    ("BOOLEAN", -7, 1, None), ("TINYINT", -6, 3, None), ("BIGINT", -5, 19, None),
    ("BLOB", -3, None, "BLOB '"), ("DECIMAL", 3, 38, None), ("INTEGER", 4, 10, None),
    ("SMALLINT", 5, 5, None), ("FLOAT", 7, 7, None), ("DOUBLE", 8, 15, None),
    ("INTERVAL", 10, None, "INTERVAL '"), ("VARCHAR", 12, None, "'"), ("DATE", 91, 10, "DATE '"),
    ("TIME", 92, 15, "TIME '"), ("TIMESTAMP", 93, 26, "TIMESTAMP '"),
    ("TIMESTAMPTZ", 93, 32, "TIMESTAMPTZ '"),
]  # fmt: skip
_DATETIME, _FIRST_DATETIME = 9, 91
_INT = pa.int32()
_TYPE_INFO = pa.schema([
    ("type_name", pa.string(), False), ("data_type", _INT, False), ("column_size", _INT),
    ("literal_prefix", pa.string()), ("literal_suffix", pa.string()),
    ("create_params", pa.list_(pa.field("item", pa.string(), False))), ("nullable", _INT, False),
    ("case_sensitive", pa.bool_(), False), ("searchable", _INT, False),
    ("unsigned_attribute", pa.bool_()), ("fixed_prec_scale", pa.bool_(), False),
    ("auto_increment", pa.bool_()), ("local_type_name", pa.string()), ("minimum_scale", _INT),
    ("maximum_scale", _INT), ("sql_data_type", _INT, False), ("datetime_subcode", _INT),
    ("num_prec_radix", _INT), ("interval_precision", _INT),
])  # fmt: skip


def sql_info(context: TransactionContext, wanted: Sequence[int]) -> pa.Table:
    """Return the capabilities with the `wanted` numbers, or all if none is given."""
    with context.engine.cursor() as cursor:
        keywords = cursor.run("SELECT upper(keyword_name) FROM duckdb_keywords() ORDER BY 1")
    known = _INFO | {_KEYWORDS: (_TEXTS, [word for (word,) in keywords])}
    numbers = [number for number in wanted or sorted(known) if number in known]
    children: list[list[object]] = [[] for _ in _KINDS]
    offsets = []
    for kind, value in (known[number] for number in numbers):
        offsets.append(len(children[kind]))
        children[kind].append(value)
    values = pa.UnionArray.from_dense(
        pa.array([known[number][0] for number in numbers], pa.int8()),
        pa.array(offsets, pa.int32()),
        list(map(pa.array, children, _KINDS.values())),
        list(_KINDS),
    )
    schema = pa.schema([("info_name", pa.uint32(), False), ("value", values.type, False)])
    return pa.table([pa.array(numbers, pa.uint32()), values], schema=schema)


def type_info(data_type: int | None) -> pa.Table:
    """Return the description of the types with this ODBC number, or of all types."""
    rows = []
    for name, code, size, prefix in (each for each in _TYPES if data_type in (None, each[1])):
        is_number, is_time = prefix is None and name != "BOOLEAN", code >= _FIRST_DATETIME
        row: dict[str, object] = {
            "type_name": name, "data_type": code, "column_size": size, "literal_prefix": prefix,
            "literal_suffix": prefix and "'", "nullable": 1, "case_sensitive": name == "VARCHAR",
            "searchable": 3 if name == "VARCHAR" else 2, "fixed_prec_scale": False,
            "sql_data_type": _DATETIME if is_time else code,
            "datetime_subcode": code - _FIRST_DATETIME + 1 if is_time else None,
        }  # fmt: skip
        if is_number:
            row |= {"unsigned_attribute": False, "auto_increment": False, "num_prec_radix": 10}
        if name == "DECIMAL":
            row |= {
                "create_params": ["precision", "scale"],
                "minimum_scale": 0,
                "maximum_scale": 38,
            }
        rows.append(row)
    return pa.Table.from_pylist(rows, _TYPE_INFO)
