"""Finds the index that a statement names, and builds the definition of a new one.

An index's name is unique only within its table. Each key of an index is a column, or a
deterministic expression of the row's columns. Nothing here changes the lake.
"""

from __future__ import annotations

import logging
import os
from dataclasses import replace
from typing import NoReturn

from skipstone.common.identifiers import Name, fold_case, new_id
from skipstone.errors import NotSupportedError, ProgrammingError, did_you_mean
from skipstone.index.handler import SummaryHandler
from skipstone.index.registry import check_index, handler_of, options_of
from skipstone.maintain.compaction.summary_builder import check_expr_settings
from skipstone.model.schema.definitions import (
    Column,
    ExpressionKey,
    HiveClauses,
    Index,
    SortColumn,
    Table,
)
from skipstone.model.schema.hive_index_tables import default_name
from skipstone.model.state.layout import Layout
from skipstone.model.state.name_resolution import Namespace
from skipstone.model.values.sort_keys import TypeFamily, sort_key_codec
from skipstone.model.values.types import SqlType
from skipstone.plan.expr.constants import ConstantExpr, Parameter, parse_constant
from skipstone.plan.expr.expressions import (
    Expr,
    ExprBuilder,
    FunctionExpr,
    columns_in,
    is_understood,
    reads_clock,
    sql_by_id,
    sql_parts,
    subexpressions,
    substituted,
    with_fields,
)
from skipstone.plan.expr.parameterize import SourceText
from skipstone.read.shadow_catalog_sync import ShadowCatalogSync
from skipstone.sql.ast_statements import CreateIndex, HiveIndex, Options, SortColumnSpec
from skipstone.sql.codegen.ddl import full_name
from skipstone.sql.codegen.projection import expression_key_column
from skipstone.sql.codegen.storage_encoding import check_storable
from skipstone.sql.parser.hive import STORAGE_PROPERTIES
from skipstone.sql.quoting import subquery
from skipstone.statements.context.transaction_context import TransactionContext
from skipstone.statements.ddl.table_definition import check_key_column
from skipstone.store.protected_paths import checked_destination
from skipstone.table.format.sort_key_arrays import can_be_summarized
from skipstone.table.lake import Lake
from skipstone.write.coercion import columns_named

_log = logging.getLogger("skipstone")
_NUMBERS = (TypeFamily.NUMBER, TypeFamily.FLOAT, TypeFamily.BOOLEAN)


def define_index(context: TransactionContext, table: Table, statement: CreateIndex) -> Index:
    """Return the checked definition of the index that a CREATE INDEX describes."""
    is_summary = isinstance(handler_of(statement.kind), SummaryHandler)
    specs = list(dict.fromkeys(statement.keys))  # to sort by a key again changes nothing
    found = [_index_key(context, table, key) for key in specs]
    columns = [each.column if isinstance(each, ExpressionKey) else each for each in found]
    for column in columns:
        _check_key(column, is_summary, columns)
    if is_summary and statement.include:
        raise ProgrammingError(f"A {statement.kind} index holds no rows, so it takes no INCLUDE.")
    include = tuple(table.column(name).id for name in statement.include or ())
    keys = (SortColumn(c.id, key.descending) for c, key in zip(columns, specs, strict=True))
    index = Index(
        new_id(), table.id, statement.name[-1], statement.kind, tuple(keys),
        include if include or is_summary else None, statement.options, is_summary=is_summary,
        expression_keys=tuple(each for each in found if isinstance(each, ExpressionKey)),
        is_advised=statement.is_advised,
        is_tuned=statement.is_tuned,
        is_unique=statement.is_unique,
    )  # fmt: skip
    if index.is_unique and any(each.time_zone for each in index.expression_keys):
        raise NotSupportedError("A unique index cannot be on what depends on the time zone.")
    if statement.hive:
        index = _with_hive_clauses(context.lake, context.namespace, table, index, statement.hive)
    check_index(Layout.from_index(table, index))
    check_expr_settings(context.engine, Layout.from_index(table, index))
    return index


def indexes_named(
    namespace: Namespace, name: Name, on: Name | None
) -> tuple[list[tuple[Table, Index]], list[str]]:
    """Return the indexes of that name with their tables, and all candidates' names, for a hint.

    Args:
        on: The table in the statement's ON clause, if it has one.
    """
    definitions = namespace.definitions
    tables: list[Table] = [namespace.table(on)] if on else definitions.tables
    tables = [table for table in tables if on or namespace.find((*name[:-1], table.name)) is table]
    pairs = [(table, index) for table in tables for index in definitions.indexes(table)]
    found = [
        (table, index) for table, index in pairs if fold_case(index.name) == fold_case(name[-1])
    ]
    return found, [index.name for _, index in pairs]


def find_index(namespace: Namespace, name: Name, on: Name | None) -> tuple[Table, Index]:
    """Return the one index of that name, with its table. A name that tables share needs ON."""
    found, names = indexes_named(namespace, name, on)
    if len(found) > 1:
        owners = " and ".join(f'"{table.name}"' for table, _ in found)
        raise ProgrammingError(f'{owners} each have an index "{name[-1]}". Add ON and the table.')
    if not found:
        hint = did_you_mean(name[-1], names)
        raise ProgrammingError(f'Index "{".".join(name)}" does not exist.{hint}')
    return found[0]


def handler_options(kind: str, properties: Options) -> Options:
    """Return the IDXPROPERTIES that the kind's index handler knows. Hive allows any others."""
    known = options_of(handler_of(kind))
    return {name: value for name, value in properties.items() if known is None or name in known}


def _check_key(column: Column, is_summary: bool, all_keys: list[Column]) -> None:
    check_key_column(column)
    if [each.id for each in all_keys].count(column.id) > 1:
        raise ProgrammingError(f'Column "{column.name}" is given twice.')
    if is_summary and not can_be_summarized(column.type):
        what = (
            f"text with the collation {column.type.collation}"
            if column.type.collation
            else column.type.text
        )
        raise NotSupportedError(f'A summary cannot be on "{column.name}": it is {what}.')


def _index_key(
    context: TransactionContext, table: Table, key: SortColumnSpec
) -> Column | ExpressionKey:
    """Return the column, or the stored expression, that an index key means.

    An expression whose value may depend on the time zone records the connection's zone.
    """
    if not key.is_expression:
        return table.column(key.column)
    expr = _parse_key_expression(context, table, key.column)
    if isinstance(expr, Column):
        return expr
    inputs = {sql_by_id(column): column for column in columns_in(expr)}
    types = {name: column.type for name, column in inputs.items()}

    def type_of(part: Expr) -> SqlType:
        found = context.planner_state.evaluator.type_of(_sql(part), types, None)
        return found or _raise_duckdbs_error(context.shadow_catalog, table, key.column)

    zone = None
    for part in subexpressions(expr):
        type_ = type_of(part)
        given = map(type_of, part.arguments if isinstance(part, FunctionExpr) else ())
        if type_.collation:
            raise NotSupportedError(f"An index cannot be on {key.column}: it has a collation.")
        # A VARIANT may hold a time with a zone, so all but a number from it may depend on the zone.
        space = sort_key_codec(type_)
        is_number = space is not None and space.family in _NUMBERS
        opens_variant = any(each.id == "variant" for each in given) and type_.id != "variant"
        if "TIME ZONE" in type_.text or (opens_variant and not is_number):
            zone = context.engine.expr_settings.timezone
    check_storable(key.column, type_of(expr))
    column = expression_key_column(key.column, type_of(expr), _sql(expr), zone)
    return ExpressionKey(
        column, _sql(expr), tuple((c.id, c.type.text) for c in inputs.values()), zone
    )


def _sql(expr: Expr) -> str:
    return "".join(map(str, sql_parts(expr, sql_by_id)))


def _parse_key_expression(context: TransactionContext, table: Table, text: str) -> Expr:
    """Parse an index key's expression, which must be a deterministic function of the row."""
    query = f"SELECT {text}\n"
    with context.engine.cursor() as cursor:
        node = cursor.parse(query)
    if node is None or "alias" in node["select_list"][0] or node["from_table"]["type"] != "EMPTY":
        _raise_duckdbs_error(context.shadow_catalog, table, text)
    builder = ExprBuilder(
        lambda each: parse_constant(each, SourceText(query)), context.engine.is_pure
    )

    def column(name: tuple[str, ...]) -> Expr:
        is_qualified = len(name) > 1 and fold_case(name[0]) == fold_case(table.name)
        first, *fields = (
            name[1:] if is_qualified and fold_case(name[1]) in table.columns_by_name else name
        )
        return with_fields(table.column(first), fields)

    expr = substituted(builder.read(node["select_list"][0]), column)
    pieces = [
        piece
        for part in subexpressions(expr)
        if isinstance(part, ConstantExpr)
        for piece in part.parts
    ]
    has_parameter = any(isinstance(piece, Parameter) for piece in pieces)
    if not is_understood(expr) or not columns_in(expr) or reads_clock(expr) or has_parameter:
        _bind(context.shadow_catalog, table, text)
        raise NotSupportedError(
            f"An index cannot be on {text}. An expression must be of the row's columns, through "
            "DuckDB's own functions, and always give the same value."
        )
    return expr


def _raise_duckdbs_error(shadow_catalog: ShadowCatalogSync, table: Table, text: str) -> NoReturn:
    """Raise DuckDB's error for a key that cannot be read, or else a general one."""
    _bind(shadow_catalog, table, text)
    raise ProgrammingError(f"{text} is neither a column nor an expression that can be a key.")


def _bind(shadow_catalog: ShadowCatalogSync, table: Table, text: str) -> None:
    shadow_catalog.check(f"SELECT {subquery(text)} FROM {full_name(table)}", None)


def _with_hive_clauses(
    lake: Lake, namespace: Namespace, table: Table, index: Index, given: HiveIndex
) -> Index:
    """Return the index with Hive's clauses, such as IN TABLE and DEFERRED REBUILD, checked."""
    if not index.is_summary and (given.table or given.partition_by or given.location):
        raise NotSupportedError(
            f"A {index.kind} index is a copy, and takes no IN TABLE, PARTITIONED BY or LOCATION."
        )
    name = given.table or ()
    if len(name) > 1 and fold_case(namespace.schema_for_new(name)) != fold_case(table.schema):
        raise NotSupportedError("An index table must be in the database of its table.")
    partition_ids = [field.column_id for field in table.partition_by]
    if given.partition_by is not None:
        partition_ids = [column.id for column in columns_named(table, given.partition_by)]
    if given.storage.keys() & STORAGE_PROPERTIES:
        _log.warning(
            'ROW FORMAT and STORED AS of index "%s" are only recorded: storage is Parquet, with '
            "summaries in a format of their own.",
            index.name,
        )
    location = given.location and os.path.realpath(
        checked_destination(given.location, only_adds=True)
    )
    if location and lake.storage.is_staged:
        raise NotSupportedError("An index of an encrypted lake, or of one in S3, has no LOCATION.")
    hive = HiveClauses(
        given.table[-1] if given.table else default_name(table, index.name),
        tuple(dict.fromkeys(partition_ids)), given.properties, given.storage, given.comment,
        location,
    )  # fmt: skip
    options = handler_options(index.kind, given.properties)
    # `only_for` lists the partitions that the index is built for: () is none yet, and None is all.
    return replace(index, options=options, only_for=() if given.is_deferred else None, hive=hive)
