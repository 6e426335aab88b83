"""Writes the SQL that encodes a column in PostgreSQL's text format, or in its binary one.

Each function takes the SQL of a value, and gives NULL for NULL.
"""

from __future__ import annotations

from skipstone.model.values.sort_keys import decimal_size
from skipstone.model.values.types import SqlType
from skipstone.server.postgres.values import pg_types as pg
from skipstone.server.postgres.values.pg_types import pg_type_of

_ITEM = '"the item"'
_NEEDS_QUOTES = r"""'(?i)^$|^null$|[\s",\\{}]'"""
_NEGATIVE = 0x4000


def as_text(value: str, type_: SqlType) -> str:
    """Return a VARCHAR with the value's text format."""
    target = pg_type_of(type_)
    if target.element:
        item = as_text(_ITEM, type_.children[0][1])
        if target.element.category not in "BN":
            quoted = rf"""'"' || regexp_replace({item}, '["\\]', '\\\0', 'g') || '"'"""
            item = f"if(regexp_matches({item}, {_NEEDS_QUOTES}), {quoted}, {item})"
        items = f"list_transform({value}, lambda {_ITEM}: coalesce({item}, 'NULL'))"
        return f"'{{' || array_to_string({items}, ',') || '}}'"
    if target.category == "D" and type_.id.endswith("_ns"):  # clients take only microseconds
        value = f"CAST({value} AS {target.sql})"
    text = f"CAST({value} AS VARCHAR)"
    match target:
        case pg.BOOL:
            return f"CASE {value} WHEN true THEN 't' WHEN false THEN 'f' END"
        case pg.BYTEA:
            return rf"'\x' || lower(hex({value}))"
        case pg.FLOAT4 | pg.FLOAT8:
            others = f"if(isnan({value}), 'NaN', replace({text}, 'inf', 'Infinity'))"
            return f"if(isfinite({value}), {text}, {others})"
        case pg.NUMERIC if _has_no_whole_digit(type_):
            return rf"regexp_replace({text}, '^(-?)\.', '\10.')"
        case pg.DATE | pg.TIMESTAMP | pg.TIMESTAMPTZ:
            early = rf"regexp_replace({text}, ' \(BC\)(.*)', '\1 BC')"
            return f"if({value} < DATE '0001-01-03', {early}, {text})"
        case pg.INTERVAL:
            return f"replace({text}, 'month', 'mon')"
        case pg.JSON if type_.id != "varchar":
            return f"if({value} IS NULL, NULL, CAST(to_json({value}) AS VARCHAR))"
    return text


def as_binary(value: str, type_: SqlType) -> str:
    """Return a BLOB with the value's binary format."""
    match target := pg_type_of(type_):
        case pg.PgType(element=pg.PgType() as element):
            return _array(value, type_.children[0][1], element)
        case pg.BOOL:
            return _big_endian(value, "TINYINT")
        case pg.INT2 | pg.INT4 | pg.INT8 | pg.OID | pg.FLOAT4 | pg.FLOAT8:
            return _big_endian(value, target.sql)
        case pg.NUMERIC:
            return _numeric(as_text(value, type_))
        case pg.BYTEA | pg.UUID:
            return f"CAST({value} AS BLOB)"
        case pg.DATE:
            return _since_2000(value, f"{value} - DATE '2000-01-01'", "INTEGER", 31)
        case pg.TIMESTAMP | pg.TIMESTAMPTZ:
            value = f"CAST({value} AS {target.sql})"
            return _since_2000(value, f"epoch_us({value}) - {pg.EPOCH_MICROSECONDS}", "BIGINT", 63)
        case pg.TIME:
            return _big_endian(f"epoch_us(CAST({value} AS TIME))", "BIGINT")
        case pg.TIMETZ:
            clock = _big_endian(f"epoch_us(CAST({value} AS TIME))", "BIGINT")
            return clock + " || " + _big_endian(f"-date_part('timezone', {value})", "INTEGER")
        case pg.INTERVAL:
            minutes = f"(hour({value}) * 60 + minute({value}))"
            return " || ".join([
                _big_endian(f"{minutes} * 60000000 + microsecond({value})", "BIGINT"),
                _big_endian(f"day({value})", "INTEGER"),
                _big_endian(f"year({value}) * 12 + month({value})", "INTEGER"),
            ])  # fmt: skip
    return f"encode({as_text(value, type_)})"


def _has_no_whole_digit(type_: SqlType) -> bool:
    """Whether DuckDB prints the type's values with no digit before the point, as in `.5`."""
    if type_.id != "decimal":
        return False
    precision, scale = decimal_size(type_.text)
    return precision == scale


def _big_endian(number: object, type_: str) -> str:
    return f"CAST(CAST(CAST({number} AS {type_}) AS BIT) AS BLOB)"


def _since_2000(value: str, count: str, type_: str, bits: int) -> str:
    """Return a count of days or microseconds, whose extremes stand for the infinities."""
    infinity = f"CASE WHEN {value} > DATE '2000-01-01' THEN {2**bits - 1} ELSE {-(2**bits)} END"
    return _big_endian(f"if(isinf({value}), {infinity}, {count})", type_)


def _joined(blobs: str) -> str:
    return f"unhex(array_to_string(list_transform({blobs}, lambda blob: hex(blob)), ''))"


def _numeric(text: str) -> str:
    """Return a decimal text as digits of base 10,000, below a header that places the point."""
    whole = "repeat('0', -length(part[2]) & 3) || part[2]"
    fraction = "part[3] || repeat('0', -length(part[3]) & 3)"
    header = [
        "(length(part[2]) + 3) // 4 + (length(part[3]) + 3) // 4",
        "(length(part[2]) - 1) // 4",
        f"if(part[1] = '-', {_NEGATIVE}, 0)",
        "length(part[3])",
    ]
    digits = f"CAST(regexp_extract_all({whole} || {fraction}, '....') AS BIGINT[])"
    numbers = f"[{', '.join(header)}] || {digits}"
    blobs = _joined(f"list_transform({numbers}, lambda n: {_big_endian('n', 'SMALLINT')})")
    parts = f"[if({text} LIKE '-%', '-', ''), split_part(ltrim({text}, '-'), '.', 1), "
    parts += f"split_part({text}, '.', 2)]"
    return f"if({text} IS NULL, NULL, list_transform([{parts}], lambda part: {blobs})[1])"


def _array(value: str, element_type: SqlType, element: pg.PgType) -> str:
    item = as_binary(_ITEM, element_type)
    sized = f"{_big_endian(f'octet_length({item})', 'INTEGER')} || {item}"
    items = f"list_transform({value}, lambda {_ITEM}: coalesce({sized}, unhex('FFFFFFFF')))"
    header = f"len({value}) > 0", f"list_count({value}) < len({value})", element.oid
    bounds = f"{_big_endian(f'len({value})', 'INTEGER')} || {_big_endian(1, 'INTEGER')}"
    parts = [_big_endian(each, "INTEGER") for each in header]
    return " || ".join([*parts, f"if(len({value}) > 0, {bounds} || {_joined(items)}, ''::BLOB)"])
