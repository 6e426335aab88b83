"""Handlers of CREATE, ALTER and DROP for sequences, types and macros.

A table keeps what it needs of them: a type as plain text, a macro expanded, and a sequence as its
handle. As in DuckDB, a type or a sequence that a table uses is still dropped only with that table.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from skipstone.common.identifiers import fold_case, new_id
from skipstone.errors import ConflictError, NotSupportedError, ProgrammingError
from skipstone.model.schema.definitions import Table
from skipstone.model.schema.schema_objects import ObjectKind, SchemaObject
from skipstone.model.state.change import Change
from skipstone.model.state.dependencies import tables_using, with_cascading_drops
from skipstone.model.state.name_resolution import Namespace
from skipstone.model.state.snapshot import Snapshot
from skipstone.sql.ast import QUERY_STARTS
from skipstone.sql.ast_statements import Drop
from skipstone.sql.codegen.ddl import create_object, full_name
from skipstone.sql.lexer.parameters import Params
from skipstone.sql.lexer.tokenizer import TokenReader
from skipstone.sql.parser.schema_objects import KINDS, CreateObject, OwnSequence
from skipstone.sql.quoting import literal
from skipstone.statements.context.transaction_context import TransactionContext
from skipstone.statements.ddl.column_definitions import define_sequence
from skipstone.statements.ddl.common import entries_to_remove, note_removal
from skipstone.statements.ddl.views import check_matviews
from skipstone.statements.results import StatementResult

_BUILTIN_TYPES = "SELECT 1 FROM duckdb_types() WHERE internal AND lower(type_name) = ?"


def create(context: TransactionContext, statement: CreateObject, params: Params) -> StatementResult:
    context.transaction.check_writable()
    kind, name = statement.kind, statement.name[-1]
    schema = context.namespace.schema_for_new(statement.name)
    old = context.snapshot.definitions.objects.get(
        key := (kind, fold_case(schema), fold_case(name))
    )
    if old and statement.if_not_exists:
        return StatementResult()
    if kind is ObjectKind.SEQUENCE:  # a new id, and so a new count
        new = define_sequence(context.engine, schema, name, statement.definition)
    else:  # grants refer to the id, so a replacement keeps them
        new = SchemaObject(old.id if old else new_id(), schema, name, kind, statement.definition)
        new = (
            _checked_type(context, new) if kind is ObjectKind.TYPE else _checked_macro(context, new)
        )
    new = context.with_creator(new)

    def pending_op(snapshot: Snapshot) -> Change:
        if fold_case(schema) not in snapshot.definitions.schemas:
            raise ProgrammingError(f'Schema "{schema}" does not exist.')
        if (current := snapshot.definitions.objects.get(key)) and not statement.or_replace:
            raise ProgrammingError(f'A {kind.noun} named "{current.name}" already exists.')
        _check_unchanged(current, old, name)
        for table in tables_using(snapshot.definitions, old) if old else ():
            raise ProgrammingError(f'Table "{table.name}" uses the {kind.noun} "{name}".')
        return Change(f"CREATE {kind}", [new], [old] if old else [])

    with _checking_matviews(context, name, applies=old is not None):
        context.transaction.apply(pending_op)
    return StatementResult()


def _checked_type(context: TransactionContext, type_: SchemaObject) -> SchemaObject:
    """Return the type as a text that names no other type of the lake, and has no query."""
    reader = TokenReader(type_.sql)
    reader.expect("AS")
    if reader.sees("ENUM (") and reader.peek(2).keyword in QUERY_STARTS:
        reader.next()
        query = f"SELECT CAST(COLUMNS(*) AS VARCHAR) FROM {reader.rest()}"
        with context.prepare_for_write(query, None) as prepared:
            rows = prepared.cursor.run(prepared.sql)
        if any(len(row) != 1 for row in rows):
            raise ProgrammingError("The query of an ENUM must have one column.")
        labels = dict.fromkeys(row[0] for row in rows if row[0] is not None)
        text = f"ENUM({', '.join(map(literal, labels))})"
    else:
        text = context.plan_cache.expander.plain_type(reader.expression())[0]
    with context.engine.cursor() as cursor:
        if cursor.run(_BUILTIN_TYPES, [type_.name.lower()]):
            raise ProgrammingError(f'A type named "{type_.name}" is built in.')
        with cursor.temporary("TYPE", new_id()) as trial:
            cursor.run(f"CREATE TEMP TYPE {trial} AS {text}")
    return replace(type_, sql=f"AS {text}")


def _checked_macro(context: TransactionContext, macro: SchemaObject) -> SchemaObject:
    """Have DuckDB bind the macro on a cursor with no temporary objects, since all must call it."""
    if fold_case(macro.name) in context.engine.functions().names:
        raise NotSupportedError(
            f"A macro of the lake cannot hide the function {macro.name}(). A TEMP MACRO can."
        )
    trial, shadow_catalog = replace(macro, name=f"trial_{new_id()}"), context.shadow_catalog
    with (
        context.engine.cursor() as cursor,
        shadow_catalog.showing(cursor, None),
        cursor.transaction(),
    ):
        cursor.run(create_object(trial))
        cursor.run(f"DROP {macro.kind} {full_name(trial)}")
    return macro


def own_sequence(
    context: TransactionContext, statement: OwnSequence, params: Params
) -> StatementResult:
    """Have a sequence dropped with a table."""
    namespace, owner = context.namespace, statement.owner
    if statement.if_exists and not namespace.find_object(ObjectKind.SEQUENCE, statement.name):
        return StatementResult()
    old, has_column = (
        namespace.object(ObjectKind.SEQUENCE, statement.name),
        bool(owner[1:]) and not namespace.find(owner),
    )
    table = namespace.table(owner[:-1] if has_column else owner)
    if has_column:
        table.column(owner[-1])
    if old.table_id not in (None, table.id):
        raise ProgrammingError(f'Another table owns the sequence "{old.name}".')

    def pending_op(snapshot: Snapshot) -> Change:
        _check_unchanged(snapshot.definitions.by_id.get(old.id), old, old.name)
        return Change("ALTER SEQUENCE", [replace(old, table_id=table.id)], [old])

    context.transaction.apply(pending_op)
    return StatementResult()


def find_named(namespace: Namespace, kind: str, name: tuple[str, ...]) -> SchemaObject | None:
    """Return the object that a statement names. A macro may also be one that gives a table."""
    found = namespace.find_object(KINDS[kind], name)
    is_macro = KINDS[kind] is ObjectKind.MACRO
    return found or (namespace.find_object(ObjectKind.TABLE_MACRO, name) if is_macro else None)


def named_object(namespace: Namespace, kind: str, name: tuple[str, ...]) -> SchemaObject:
    """Return what `find_named` does, or raise if there is no such object."""
    return find_named(namespace, kind, name) or namespace.object(KINDS[kind], name)


def drop_object(context: TransactionContext, statement: Drop) -> None:
    context.transaction.check_writable()
    if statement.if_exists and not find_named(context.namespace, statement.kind, statement.name):
        return
    old = named_object(context.namespace, statement.kind, statement.name)
    users: list[Table] = tables_using(context.snapshot.definitions, old)
    if users and not statement.cascade:
        raise ProgrammingError(
            f'Table "{users[0].name}" uses the {old.kind.noun} "{old.name}". CASCADE drops both.'
        )
    owner = context.snapshot.definitions.table(old.table_id or "")
    if owner and not statement.cascade:
        raise ProgrammingError(f'Table "{owner.name}" owns the sequence "{old.name}". Add CASCADE.')

    def pending_op(snapshot: Snapshot) -> Change:
        _check_unchanged(snapshot.definitions.by_id.get(old.id), old, old.name)
        if [e.id for e in tables_using(snapshot.definitions, old)] != [e.id for e in users]:
            raise ConflictError(f'Another transaction has changed what uses "{old.name}".')
        entries = [entry for table in users for entry in entries_to_remove(snapshot, table)]
        change = Change(f"DROP {old.kind}", remove=[*entries, old])
        return with_cascading_drops(snapshot, change, statement.cascade)

    for table in users:
        note_removal(context, table)
    with _checking_matviews(context, old.name):
        context.transaction.apply(pending_op)


def _check_unchanged(current: object, old: SchemaObject | None, name: str) -> None:
    if current != old:
        raise ConflictError(f'Another transaction has created, replaced or dropped "{name}".')


@contextmanager
def _checking_matviews(
    context: TransactionContext, name: str, applies: bool = True
) -> Iterator[None]:
    """Wrap a change of an object, and then check the materialized views that may use it."""
    definitions = context.snapshot.definitions
    mentioned = context.planner_state.new_plan_cache(Namespace(definitions)).mentioned_names
    ids = {
        each.id
        for each in (definitions.materialized if applies else ())
        if mentioned(each.sql).names & definitions.object_names
    }
    yield
    known = {each.id for each in context.snapshot.definitions.materialized}

    def check_no_new_view(snapshot: Snapshot) -> None:
        for each in snapshot.definitions.materialized:
            if each.id not in known and fold_case(name) in mentioned(each.sql).names:
                raise ConflictError(f'Another transaction has changed what uses "{name}".')

    context.transaction.apply(check_no_new_view, always=True)
    views = [each for each in context.snapshot.definitions.materialized if each.id in ids]
    context.refreshed_views += check_matviews(context, views, name)
