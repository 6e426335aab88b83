"""Declares the JSON in which definitions, such as those of tables and indexes, are stored.

The names here are the stored format, and stay when Python's names change.
docs/internals/storage-format.md describes them.
"""

from typing import Any

from skipstone.common.record_format import TUPLES, Codec, RecordFormat, Stored, sequence_of
from skipstone.model.schema.constraints import Constraint, ConstraintKind
from skipstone.model.schema.definitions import (
    AggregateIndex,
    Column,
    Dependency,
    ExpressionKey,
    ExternalLocation,
    HiveClauses,
    Index,
    Materialization,
    MergeEngine,
    PartitionField,
    PrimaryKey,
    Schema,
    SortColumn,
    Table,
    View,
)
from skipstone.model.schema.schema_objects import ObjectKind, Progression, SchemaObject
from skipstone.model.values.types import SqlType

_CHILD = Codec(
    lambda child: [child[0], _TYPE.write(child[1])], lambda child: (child[0], _TYPE.read(child[1]))
)
_TYPE: RecordFormat[SqlType] = RecordFormat(
    SqlType, "id", "text", Stored("children", sequence_of(_CHILD)), "collation"
)
_COLUMN = RecordFormat(
    Column,
    "id",
    "name",
    "stored_name",
    Stored("type", _TYPE.as_object),
    "not_null",
    "default",
    "fill",
    "comment",
    Stored("form", attribute="dtype_metadata"),
    "identity",
    "generated",
    Stored("type_ids", TUPLES),
)
_CONSTRAINT = RecordFormat(
    Constraint,
    Stored("kind", Codec(str, ConstraintKind)),
    "name",
    Stored("column_ids", TUPLES),
    "sql",
    "parent_id",
    Stored("parent_column_ids", TUPLES),
    "is_enforced",
)
_SORT_KEYS = sequence_of(RecordFormat(SortColumn, "column_id", "descending").as_object)
_BY_COLUMN_ID = Codec(dict, lambda stored: {int(id_): value for id_, value in stored.items()})
_PRIMARY_KEY = RecordFormat(
    PrimaryKey,
    Stored("column_ids", TUPLES),
    Stored("engine", Codec(str, MergeEngine)),
    "sequence_id",
    Stored("functions", _BY_COLUMN_ID),
)
_PARTITION_FIELD = RecordFormat(PartitionField, "column_id", "period")
_EXTERNAL = RecordFormat(
    ExternalLocation,
    "location",
    "format",
    "state",
    Stored("keys", attribute="field_digest"),
    "catalog",
    Stored("folders", TUPLES),
)
_TABLE = RecordFormat(
    Table,
    "id",
    "schema",
    "name",
    Stored("columns", sequence_of(_COLUMN.as_object)),
    "generation",
    "last_column_id",
    Stored("cluster_by", _SORT_KEYS),
    "properties",
    Stored("key", _PRIMARY_KEY.as_object, "primary_key"),
    Stored("partition_by", sequence_of(_PARTITION_FIELD.as_object)),
    "text_format",
    "comment",
    Stored("external", _EXTERNAL.as_object),
    "creator_id",
    Stored("constraints", sequence_of(_CONSTRAINT.as_object)),
)

_DEPENDENCY = RecordFormat(Dependency, "schema", "name", Stored("columns", TUPLES))
_AGGREGATE_INDEX = RecordFormat(
    AggregateIndex,
    "table_id",
    "name",
    Stored("keys", TUPLES),
    Stored("partition_by", TUPLES),
    "properties",
    "comment",
    "is_deferred",
)
_MATERIALIZATION = RecordFormat(
    Materialization,
    Stored("needs", sequence_of(_DEPENDENCY.as_object), "dependencies"),
    Stored("cluster_by", _SORT_KEYS),
    Stored("store", _TABLE.as_object, "backing_table"),
    Stored("index", _AGGREGATE_INDEX.as_object),
    "is_advised",
    "is_tuned",
)
_VIEW = RecordFormat(
    View,
    "id",
    "schema",
    "name",
    "sql",
    Stored("aliases", TUPLES),
    Stored("materialization", _MATERIALIZATION.as_object),
    "creator_id",
    "comment",
    "column_comments",
)

_EXPRESSION_KEY = RecordFormat(
    ExpressionKey,
    Stored("column", _COLUMN.as_object),
    "sql",
    Stored("inputs", TUPLES),
    Stored("zone", attribute="time_zone"),
)
_HIVE_CLAUSES = RecordFormat(
    HiveClauses,
    "table_name",
    Stored("partition_ids", TUPLES),
    "properties",
    "storage",
    "comment",
    "location",
)
_INDEX = RecordFormat(
    Index,
    "id",
    "table_id",
    "name",
    "kind",
    Stored("keys", _SORT_KEYS),
    Stored("include", TUPLES),
    "options",
    "inherited",
    "is_summary",
    Stored("computed", sequence_of(_EXPRESSION_KEY.as_object), "expression_keys"),
    Stored("only_for", TUPLES),
    Stored("hive", _HIVE_CLAUSES.as_object),
    "is_advised",
    "is_tuned",
    "is_unique",
    "is_implicit",
    "comment",
)

_PROGRESSION = RecordFormat(Progression, "start", "increment", "least", "greatest", "cycles")
_SCHEMA_OBJECT = RecordFormat(
    SchemaObject,
    "id",
    "schema",
    "name",
    Stored("kind", Codec(str, ObjectKind)),
    "sql",
    Stored("progression", _PROGRESSION.as_object),
    "table_id",
    "comment",
    "creator_id",
)

FORMATS: dict[str, RecordFormat[Any]] = {
    "schema": RecordFormat(Schema, "id", "name", "creator_id"),
    "table": _TABLE,
    "view": _VIEW,
    "index": _INDEX,
    "object": _SCHEMA_OBJECT,
}
"""The format of each definition, by the `kind` of its row in the catalog."""

KINDS = {Schema: "schema", Table: "table", View: "view", Index: "index", SchemaObject: "object"}
