"""The structs of Parquet's footer and page index, as far as `pages.py` needs them.

The numbers are those of the fields in Parquet's Thrift definition. Fields that are not declared
here are skipped when a struct is read.
"""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, TypeVar, dataclass_transform

from thrift.protocol.TBase import TBase
from thrift.protocol.TCompactProtocol import TCompactProtocolAcceleratedFactory
from thrift.Thrift import TType
from thrift.TSerialization import deserialize, serialize

INT32, INT64, BYTE_ARRAY, FIXED_LEN_BYTE_ARRAY = 1, 2, 6, 7
"""Some of Parquet's physical types."""

_ThriftType = tuple[int, Any]
_BOOL, _I32, _I64 = (TType.BOOL, None), (TType.I32, None), (TType.I64, None)
_BYTES, _TEXT = (TType.STRING, "BINARY"), (TType.STRING, "UTF8")
_PROTOCOL = TCompactProtocolAcceleratedFactory()

S = TypeVar("S", bound="_Struct")


def _numbered(number: int, type_: _ThriftType, default: Any = None) -> Any:
    return field(default=default, metadata={"number": number, "type": type_})


def _list_of(item: _ThriftType) -> _ThriftType:
    return TType.LIST, (*item, False)


def _nested(struct: type[_Struct]) -> _ThriftType:
    return TType.STRUCT, [struct, struct.thrift_spec]


@dataclass_transform()
class _Struct(TBase):  # type: ignore[misc]
    """Makes each subclass a dataclass that Thrift can read and write."""

    thrift_spec: ClassVar[tuple[Any, ...]]

    def __init_subclass__(cls) -> None:
        declared = {each.metadata["number"]: each for each in fields(dataclass(cls))}
        spec: list[Any] = [None] * (max(declared, default=0) + 1)
        for number, each in declared.items():
            kind, details = each.metadata["type"]
            spec[number] = number, kind, each.name, details, None
        cls.thrift_spec = tuple(spec)

    @classmethod
    def from_bytes(cls: type[S], data: bytes) -> S:
        return deserialize(cls(), data, _PROTOCOL)  # type: ignore[no-any-return]

    def to_bytes(self) -> bytes:
        return serialize(self, _PROTOCOL)  # type: ignore[no-any-return]


class _Empty(_Struct):
    pass


class _TimeUnit(_Struct):
    millis: _Empty | None = _numbered(1, _nested(_Empty))
    micros: _Empty | None = _numbered(2, _nested(_Empty))
    nanos: _Empty | None = _numbered(3, _nested(_Empty))


class _TimeType(_Struct):
    is_utc: bool = _numbered(1, _BOOL)
    unit: _TimeUnit = _numbered(2, _nested(_TimeUnit))


class LogicalType(_Struct):
    """A column's type, if it is a time. Every other type shows in `converted_type` too."""

    time: _TimeType | None = _numbered(7, _nested(_TimeType))
    timestamp: _TimeType | None = _numbered(8, _nested(_TimeType))


class SchemaElement(_Struct):
    """A node of the schema's tree. The footer lists the nodes depth first, from the root."""

    type: int | None = _numbered(1, _I32)
    type_length: int | None = _numbered(2, _I32)
    repetition: int | None = _numbered(3, _I32)
    name: str = _numbered(4, _TEXT)
    children: int | None = _numbered(5, _I32)
    converted_type: int | None = _numbered(6, _I32)
    scale: int | None = _numbered(7, _I32)
    precision: int | None = _numbered(8, _I32)
    logical_type: LogicalType | None = _numbered(10, _nested(LogicalType))


class ColumnMetaData(_Struct):
    """Where a column chunk's pages are, and how they are compressed."""

    type: int = _numbered(1, _I32)
    codec: int = _numbered(4, _I32)
    values: int = _numbered(5, _I64)
    compressed_size: int = _numbered(7, _I64)
    data_page_offset: int = _numbered(9, _I64)
    dictionary_page_offset: int | None = _numbered(11, _I64)
    uncompressed_size: int = _numbered(6, _I64, 0)
    # The format demands these, and no reader needs them.
    encodings: tuple[int, ...] = _numbered(2, _list_of(_I32), ())
    path: tuple[str, ...] = _numbered(3, _list_of(_TEXT), ())


class ColumnChunk(_Struct):
    """One leaf column of a row group, with the places of its two parts of the page index."""

    metadata: ColumnMetaData = _numbered(3, _nested(ColumnMetaData))
    file_offset: int = _numbered(2, _I64, 0)
    offset_index_offset: int | None = _numbered(4, _I64)
    offset_index_length: int | None = _numbered(5, _I32)
    column_index_offset: int | None = _numbered(6, _I64)
    column_index_length: int | None = _numbered(7, _I32)


class RowGroup(_Struct):
    """A block."""

    columns: list[ColumnChunk] = _numbered(1, _list_of(_nested(ColumnChunk)))
    rows: int = _numbered(3, _I64)
    uncompressed_size: int = _numbered(2, _I64, 0)


class FileMetaData(_Struct):
    """The footer."""

    schema: list[SchemaElement] = _numbered(2, _list_of(_nested(SchemaElement)))
    rows: int = _numbered(3, _I64)
    row_groups: list[RowGroup] = _numbered(4, _list_of(_nested(RowGroup)))
    version: int = _numbered(1, _I32, 2)


class PageLocation(_Struct):
    """Where a data page lies, with its header, and the number in the block of its first row."""

    offset: int = _numbered(1, _I64)
    size: int = _numbered(2, _I32)
    first_row: int = _numbered(3, _I64)


class OffsetIndex(_Struct):
    """The data pages of a column chunk."""

    pages: list[PageLocation] = _numbered(1, _list_of(_nested(PageLocation)))


class ColumnIndex(_Struct):
    """The bounds of each data page of a column chunk, in Parquet's plain encoding."""

    has_only_nulls: list[bool] = _numbered(1, _list_of(_BOOL))
    lows: list[bytes] = _numbered(2, _list_of(_BYTES))
    highs: list[bytes] = _numbered(3, _list_of(_BYTES))
