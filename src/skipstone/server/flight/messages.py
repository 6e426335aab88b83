"""The Protobuf messages of Flight SQL, as far as the server uses them. PyArrow has none.

The specification is https://arrow.apache.org/docs/format/FlightSql.html. The messages are defined
in Apache Arrow's format/FlightSql.proto and, for sessions and cancellation, format/Flight.proto.

Their classes are built at import from `_FIELDS`, which gives each field as its name, number and
type. `*` marks a repeated field. An enum is declared as int32, and a map as a repeated pair, which
are the same on the wire. Fields that the server ignores are left out.
"""

from __future__ import annotations

from typing import Any

from google.protobuf import any_pb2, descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from skipstone.errors import NotSupportedError, ProgrammingError

_PACKAGE = "arrow.flight.protocol.sql"
_TABLE_FIELDS = "catalog 1 string, db_schema 2 string, table 3 string"
_STATEMENT_FIELDS = "query 1 string, transaction_id 2 bytes"
_HANDLE = "prepared_statement_handle 1 bytes"
_FIELDS = {
    "CommandGetSqlInfo": "info 1 *uint32",
    "CommandGetXdbcTypeInfo": "data_type 1 int32",
    "CommandGetCatalogs": "",
    "CommandGetDbSchemas": "catalog 1 string, db_schema_filter_pattern 2 string",
    "CommandGetTables": "catalog 1 string, db_schema_filter_pattern 2 string, "
    "table_name_filter_pattern 3 string, table_types 4 *string, include_schema 5 bool",
    "CommandGetTableTypes": "",
    "CommandGetPrimaryKeys": _TABLE_FIELDS,
    "CommandGetExportedKeys": "",
    "CommandGetImportedKeys": "",
    "CommandGetCrossReference": "",
    "CommandStatementQuery": _STATEMENT_FIELDS,
    "CommandStatementUpdate": _STATEMENT_FIELDS,
    "CommandPreparedStatementQuery": _HANDLE,
    "CommandPreparedStatementUpdate": _HANDLE,
    "TableDefinitionOptions": "if_not_exist 1 int32, if_exists 2 int32",
    "CommandStatementIngest": "table_definition_options 1 TableDefinitionOptions, "
    "table 2 string, schema 3 string, catalog 4 string, temporary 5 bool, "
    "transaction_id 6 bytes, options 1000 *bytes",
    "TicketStatementQuery": "statement_handle 1 bytes",
    "DoPutUpdateResult": "record_count 1 int64",
    "DoPutPreparedStatementResult": _HANDLE,
    "ActionCreatePreparedStatementRequest": _STATEMENT_FIELDS,
    "ActionCreatePreparedStatementResult": "prepared_statement_handle 1 bytes, "
    "dataset_schema 2 bytes, parameter_schema 3 bytes, is_update 4 bool",
    "ActionClosePreparedStatementRequest": _HANDLE,
    "ActionBeginTransactionResult": "transaction_id 1 bytes",
    "ActionEndTransactionRequest": "transaction_id 1 bytes, action 2 int32",
    "ActionCancelQueryRequest": "info 1 bytes",
    "ActionCancelQueryResult": "result 1 int32",
    # These are Flight's own, and are never wrapped in an Any. So their names do not travel, and
    # one class serves for all messages of the same form.
    "CancelFlightInfoRequest": "info 1 bytes",
    "Status": "status 1 int32",
    "OptionValue": "string_value 1 string, bool_value 2 bool",
    "Option": "name 1 string, value 2 OptionValue",
    "Options": "options 1 *Option",
    "OptionError": "name 1 string, error 2 Status",
    "OptionErrors": "errors 1 *OptionError",
}


def _classes() -> dict[str, Any]:
    field_kind = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="flight_sql.proto", package=_PACKAGE)
    for message_name, fields in _FIELDS.items():
        message = file.message_type.add(name=message_name)
        for name, number, type_ in map(str.split, filter(None, fields.split(", "))):
            label = field_kind.LABEL_REPEATED if "*" in type_ else field_kind.LABEL_OPTIONAL
            field = message.field.add(name=name, number=int(number), label=label)
            if (type_ := type_.lstrip("*")) in _FIELDS:
                field.type, field.type_name = field_kind.TYPE_MESSAGE, f".{_PACKAGE}.{type_}"
            else:
                field.type = getattr(field_kind, f"TYPE_{type_.upper()}")
    found = descriptor_pool.DescriptorPool().AddSerializedFile(file.SerializeToString())
    return {n: message_factory.GetMessageClass(d) for n, d in found.message_types_by_name.items()}


_CLASSES = _classes()


def name_of(message: Any) -> str:
    return str(message.DESCRIPTOR.name)


def dump(name: str, /, **fields: object) -> bytes:
    """Return the message `name` with these fields, serialized."""
    return bytes(_CLASSES[name](**fields).SerializeToString())


def pack(name: str, /, **fields: object) -> bytes:
    """Return the message serialized and wrapped in an Any, as Flight SQL sends its messages."""
    url = f"type.googleapis.com/{_PACKAGE}.{name}"
    return bytes(any_pb2.Any(type_url=url, value=dump(name, **fields)).SerializeToString())


def load(name: str, data: bytes) -> Any:
    """Parse a message of a known type, the inverse of `dump`."""
    return _parsed(_CLASSES[name], data)


def unpack(data: bytes) -> Any:
    """Parse a message that is wrapped in an Any, the inverse of `pack`."""
    wrapped = _parsed(any_pb2.Any, data)
    if (name := wrapped.type_url.rpartition(".")[2]) not in _CLASSES:
        raise NotSupportedError(f"The server does not take the message {name[:80]!r}.")
    return load(name, wrapped.value)


def _parsed(kind: Any, data: bytes) -> Any:
    try:
        return kind.FromString(data)
    except DecodeError:
        raise ProgrammingError("This is no message of Flight SQL.") from None
