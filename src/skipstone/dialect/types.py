"""SQLAlchemy's types as DuckDB's, and back."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from datetime import timedelta
from decimal import Decimal
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql
from sqlalchemy.sql.compiler import GenericTypeCompiler
from sqlalchemy.types import TypeEngine, UserDefinedType

from skipstone.sql.lexer.tokenizer import tokenize
from skipstone.sql.quoting import literal

_SINGLE_PRECISION_BITS = 24


class NamedType(UserDefinedType[Any]):
    """A type that SQLAlchemy lacks, such as a STRUCT, by its name in SQL."""

    cache_ok = True

    def __init__(self, name: str) -> None:
        self.name = name

    def get_col_spec(self, **_: Any) -> str:
        return self.name


class TypeCompiler(GenericTypeCompiler):
    """Spells types. One without a precision gets a wide one, where DuckDB's own would round."""

    def visit_FLOAT(self, type_: Any, **_: Any) -> str:
        is_single = type_.precision and type_.precision <= _SINGLE_PRECISION_BITS
        return "FLOAT" if is_single else "DOUBLE"

    def visit_NUMERIC(self, type_: Any, **_: Any) -> str:
        if type_.precision is None:
            return f"DECIMAL(38, {9 if type_.scale is None else type_.scale})"
        return f"DECIMAL({type_.precision}, {type_.scale or 0})"

    def visit_TIMESTAMP(self, type_: Any, **_: Any) -> str:
        return "TIMESTAMPTZ" if type_.timezone else "TIMESTAMP"

    def visit_TIME(self, type_: Any, **_: Any) -> str:
        return "TIMETZ" if type_.timezone else "TIME"

    def visit_INTERVAL(self, type_: Any, **_: Any) -> str:
        return "INTERVAL"

    def visit_JSON(self, type_: Any, **_: Any) -> str:
        return "JSON"

    def visit_ARRAY(self, type_: Any, **options: Any) -> str:
        return self.process(type_.item_type, **options) + "[]" * (type_.dimensions or 1)

    def visit_BLOB(self, type_: Any, **_: Any) -> str:
        return "BLOB"

    visit_DECIMAL = visit_NUMERIC
    visit_DATETIME = visit_TIMESTAMP
    visit_BINARY = visit_VARBINARY = visit_BLOB
    visit_CLOB = visit_NCLOB = GenericTypeCompiler.visit_TEXT
    visit_JSONB = visit_JSON


def _number_processor(type_: Any, *_: Any) -> Callable[[Any], Any]:
    """Return the conversion to the class that the type asks for. A quotient comes as a float."""
    if not type_.asdecimal:
        return lambda value: None if value is None else float(value)
    scale = type_._effective_decimal_return_scale
    return lambda value: Decimal(f"{value:.{scale}f}") if isinstance(value, float) else value


class _Numeric(sa.Numeric[Any]):
    result_processor = _number_processor


class _Float(sa.Float[Any]):
    result_processor = _number_processor


class _Interval(postgresql.INTERVAL):
    @classmethod
    def adapt_emulated_to_native(cls, *_: Any, **__: Any) -> _Interval:
        return cls()

    def literal_processor(self, dialect: Any) -> Callable[[timedelta], str]:
        return lambda value: (
            f"INTERVAL '{value.days} days {value.seconds}.{value.microseconds:06} seconds'"
        )


class _BoundAsPath:
    """Binds keys and positions as a path such as `$."items"[0]`.

    So it does a single key, since DuckDB would take some keys for paths.
    """

    def bind_processor(self, dialect: Any) -> Any:
        return _json_path

    def literal_processor(self, dialect: Any) -> Any:
        return lambda value: literal(_json_path(value))


class _JSONPath(_BoundAsPath, sa.JSON.JSONPathType):
    pass


class _JSONIndex(_BoundAsPath, sa.JSON.JSONIndexType):
    pass


def _json_path(steps: Sequence[str | int] | str | int) -> str:
    def step(key: str | int) -> str:
        if isinstance(key, int):
            return f"[{key}]"
        return '."{}"'.format(re.sub(r'["\\]', r"\\\g<0>", key))

    return "$" + "".join(map(step, [steps] if isinstance(steps, str | int) else steps))


COLSPECS: dict[Any, Any] = {
    sa.Numeric: _Numeric,
    sa.Float: _Float,
    sa.Interval: _Interval,
    postgresql.INTERVAL: _Interval,
    sa.ARRAY: postgresql.ARRAY,
    sa.JSON.JSONPathType: _JSONPath,
    sa.JSON.JSONIndexType: _JSONIndex,
}
"""The classes that convert the values of SQLAlchemy's types, where those need one."""

_BY_NAME: dict[str, Callable[[], TypeEngine[Any]]] = {
    "BOOLEAN": sa.BOOLEAN,
    **dict.fromkeys(("TINYINT", "UTINYINT", "SMALLINT"), sa.SMALLINT),
    **dict.fromkeys(("USMALLINT", "INTEGER"), sa.INTEGER),
    **dict.fromkeys(("UINTEGER", "BIGINT"), sa.BIGINT),
    "FLOAT": sa.REAL,
    "DOUBLE": sa.DOUBLE,
    "VARCHAR": sa.VARCHAR,
    "BLOB": sa.BLOB,
    "UUID": sa.UUID,
    "JSON": sa.JSON,
    "DATE": sa.DATE,
    "TIME": sa.TIME,
    "TIME WITH TIME ZONE": lambda: sa.TIME(timezone=True),
    **dict.fromkeys(("TIMESTAMP", "TIMESTAMP_S", "TIMESTAMP_MS", "TIMESTAMP_NS"), sa.TIMESTAMP),
    "TIMESTAMP WITH TIME ZONE": lambda: sa.TIMESTAMP(timezone=True),
    "INTERVAL": postgresql.INTERVAL,
}


def reflected_type(name: str) -> TypeEngine[Any]:
    """Return SQLAlchemy's type for one of DuckDB's, which is named as in `information_schema`."""
    if name.endswith("[]") and not name.endswith("][]"):
        return sa.ARRAY(reflected_type(name[:-2]))
    if found := re.fullmatch(r"DECIMAL\((\d+), ?(\d+)\)", name):
        return sa.NUMERIC(int(found[1]), int(found[2]))
    if name.startswith("ENUM(") and name.endswith(")"):
        return sa.Enum(*(each.value for each in tokenize(name) if each.kind == "string"))
    return _BY_NAME[name]() if name in _BY_NAME else NamedType(name)
