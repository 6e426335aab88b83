"""Builds columns from their definitions: types, defaults, generated values and identities.

DuckDB reads the definitions, on a cursor that has none of the connection's temporary objects.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from skipstone.common.identifiers import REGISTERED_PREFIX, fold_case, new_id, unused_name
from skipstone.engine.engine import Engine
from skipstone.errors import NotSupportedError, ProgrammingError
from skipstone.model.schema.definitions import Column, Table
from skipstone.model.schema.schema_objects import ObjectKind, Progression, SchemaObject
from skipstone.model.state.change import Change
from skipstone.model.state.snapshot import Snapshot
from skipstone.plan.expr.column_references import column_references
from skipstone.sql.ast_statements import ColumnSpec, Identity
from skipstone.sql.codegen import sequence_calls
from skipstone.sql.codegen.ddl import column_definitions, table_elements
from skipstone.sql.codegen.projection import input_name
from skipstone.sql.lexer.name_scan import scan_names
from skipstone.sql.lexer.text_edits import with_replacements
from skipstone.sql.lexer.time_functions import clock_functions
from skipstone.sql.lexer.tokenizer import TokenReader
from skipstone.sql.parser.clauses import without_query
from skipstone.sql.quoting import identifier, subquery
from skipstone.statements.context.transaction_context import TransactionContext
from skipstone.table.schema_change import new_columns

_SELECT = "SELECT "
_GREATEST = {"tinyint": 2**7 - 1, "smallint": 2**15 - 1, "integer": 2**31 - 1}
_READ_THE_SESSION = ("age", "current_", "getvariable")  # `age` may read the clock


def declared_columns(
    context: TransactionContext, specs: Sequence[ColumnSpec], table: Table | None = None
) -> list[Column]:
    """Return the columns that the definitions declare. `with_computed_values` completes them.

    Args:
        table: The table that the columns will be added to, after whose column ids they are
            numbered.
    """
    types = [context.plan_cache.expander.plain_type(each.type) for each in specs]
    texts = [_definition(each, type_) for each, (type_, _) in zip(specs, types, strict=True)]
    for spec in specs:
        check_lasting(context, f"{spec.rest} {spec.generated or ''}", "A column's definition")
    if table and any(each.generated for each in specs):
        texts.insert(0, column_definitions(table.columns))
    with context.engine.cursor() as cursor, cursor.scratch_table() as scratch:
        cursor.run(f"CREATE TEMP TABLE {scratch} ({', '.join(texts)})")
        columns = new_columns((cursor.columns(f"FROM {scratch}") or [])[-len(specs) :], table)
        described = cursor.run(f"DESCRIBE {scratch}")[-len(specs) :]
    return [
        replace(
            column,
            not_null=(row[2] == "NO" and not spec.generated) or spec.identity is not None,
            default=None if spec.generated else row[4],
            comment=spec.comment,
            type_ids=tuple(each.id for each in named),
        )
        for column, spec, row, (_, named) in zip(columns, specs, described, types, strict=True)
    ]


def _definition(spec: ColumnSpec, type_: str) -> str:
    name = identifier(spec.name) if spec.written_name.startswith("`") else spec.written_name
    generated = spec.generated and f"GENERATED ALWAYS AS {subquery(spec.generated)}"
    return f"{name} {type_} {generated or ''} {spec.rest}"


def check_lasting(context: TransactionContext, sql: str, what: str) -> None:
    """Refuse SQL that a table is to keep, if another connection could not evaluate it."""
    calls = scan_names(sql).calls
    for name in calls & sequence_calls.FUNCTIONS.keys():
        raise ProgrammingError(
            f"In {what.lower()}, {name}() needs the name of a sequence that exists."
        )
    own = (
        each for each in context.engine.python_functions if not each.startswith(REGISTERED_PREFIX)
    )
    for name in calls & {*own, *context.namespace.macro_names}:
        raise NotSupportedError(f"{what} cannot call {name}(). Write its expression out.")


def row_expression(context: TransactionContext, table: Table, sql: str, what: str) -> str:
    """Return an expression of the table's row as it is stored, with the columns named by id."""
    check_lasting(context, without_query(subquery(sql), what), what)
    query, edits = _SELECT + sql, []
    root = context.engine.parse(query)
    for name, start, end in column_references(root, query) if root else ():
        reader = TokenReader(query, end)
        is_qualified = name == fold_case(table.name) and reader.accept(".")
        if is_qualified and fold_case(reader.peek().value) in table.columns_by_name:
            name, end = fold_case(reader.peek().value), reader.peek().end
        if column := table.columns_by_name.get(name):
            edits.append((start, end, input_name(column.id)))
    return with_replacements(query, edits).removeprefix(_SELECT)


def with_computed_values(
    context: TransactionContext, table: Table, specs: Sequence[ColumnSpec]
) -> tuple[Table, list[SchemaObject]]:
    """Return the table with the expressions of generated columns, and the defaults of identities.

    Also return the sequences of those identities, for `add_sequences`.
    """
    sequences: list[SchemaObject] = []
    for spec in specs:
        column = table.column(spec.name)
        if spec.generated:
            column = replace(column, generated=_generated(context, table, spec.generated))
        elif spec.identity:
            sequences.append(_identity_sequence(context, table, column, spec.identity))
            default = sequence_calls.call("nextval", sequences[-1])
            column = replace(column, identity=spec.identity.when, default=default)
        table = with_column(table, column) if spec.generated or spec.identity else table
    return table, sequences


def _generated(context: TransactionContext, table: Table, sql: str) -> str:
    mentioned = scan_names(sql)
    clock_words = mentioned.calls | (mentioned.names - table.columns_by_name.keys())
    varies = any(each.startswith(_READ_THE_SESSION) for each in mentioned.calls)
    if varies or context.engine.are_volatile(mentioned.calls) or clock_functions(clock_words):
        raise NotSupportedError(
            "A generated column is stored, so it must always have the same value, which "
            f"{sequence_calls.with_names(sql)} may not."
        )
    return row_expression(context, table, sql, "A generated column")


def _identity_sequence(
    context: TransactionContext, table: Table, column: Column, identity: Identity
) -> SchemaObject:
    if column.default is not None or not column.type.id.endswith(("int", "integer")):
        raise ProgrammingError(f'Identity column "{column.name}" is an integer, with no DEFAULT.')
    context.connection_state.sequences.enable(context.engine)
    defaults = " ".join(each.default or "" for each in table.columns)
    taken = {
        fold_case(each.name)
        for each in context.snapshot.definitions.objects.values()
        if each.schema == table.schema and (each.table_id != table.id or each.id in defaults)
    }
    name = unused_name(f"{table.name}_{column.name}_seq", taken)
    sequence = define_sequence(context.engine, table.schema, name, identity.options)
    assert sequence.progression is not None
    greatest = min(sequence.progression.greatest, _GREATEST.get(column.type.id, 2**63))
    values = sequence.progression._replace(greatest=max(greatest, sequence.progression.start))
    sequence = replace(sequence, sql=values.as_options(), progression=values, table_id=table.id)
    return context.with_creator(sequence)


def define_sequence(engine: Engine, schema: str, name: str, options: str) -> SchemaObject:
    """Return the definition of a sequence with the options of CREATE SEQUENCE."""
    fields = "start_value, increment_by, min_value, max_value, cycle"
    with engine.cursor() as cursor, cursor.temporary("SEQUENCE", id_ := new_id()) as trial:
        cursor.run(f"CREATE TEMP SEQUENCE {trial} {options}")
        [row] = cursor.run(
            f"SELECT {fields} FROM duckdb_sequences() WHERE sequence_name = ?", [id_]
        )
    values = Progression(*row)
    return SchemaObject(id_, schema, name, ObjectKind.SEQUENCE, values.as_options(), values)


def add_sequences(context: TransactionContext, sequences: Sequence[SchemaObject]) -> None:
    """Add the sequences of a table's identity columns, once the table has those."""

    def pending_op(snapshot: Snapshot) -> Change:
        for each in sequences:
            if (
                each.kind,
                fold_case(each.schema),
                fold_case(each.name),
            ) in snapshot.definitions.objects:
                raise ProgrammingError(f'A sequence named "{each.name}" already exists.')
        return Change("CREATE SEQUENCE", sequences)

    if sequences:
        context.transaction.apply(pending_op)


def check_definition(engine: Engine, table: Table) -> None:
    """Raise what DuckDB finds wrong with the table's columns and constraints taken together."""
    with engine.cursor() as cursor, cursor.scratch_table() as scratch:
        cursor.run(f"CREATE TEMP TABLE {scratch} ({table_elements(table)})")


def with_column(table: Table, column: Column) -> Table:
    """Return the table with `column` in the place of the column that has its id."""
    return replace(table, columns=tuple(column if c.id == column.id else c for c in table.columns))
