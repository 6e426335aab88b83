"""Prints the statements that make a table or a view again, in Skipstone's own syntax."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

from skipstone.common.identifiers import DEFAULT_SCHEMA
from skipstone.model.schema.constraints import ConstraintKind
from skipstone.model.schema.definitions import (
    AggregateIndex,
    Column,
    HiveClauses,
    Index,
    Option,
    Relation,
    Table,
    View,
)
from skipstone.model.state.snapshot import Definitions
from skipstone.sql.codegen import ddl, sequence_calls
from skipstone.sql.parser import hive
from skipstone.sql.quoting import identifier, identifiers, literal


def for_table(definitions: Definitions, table: Table) -> list[str]:
    """Return the statements for a table, its comments and its indexes, but for automatic ones."""
    name = _name(table)
    statements = [_external(table) if table.external else _table(definitions, table)]
    if table.external and table.properties:
        statements.append(f"ALTER TABLE {name} SET {_options(properties_of(table))}")
    statements += ddl.comments_on(table, name)
    for index in definitions.indexes(table):
        if not (index.is_implicit or index.is_tuned):
            statements += _index(table, index)
    for view in definitions.views_of(table):
        if view.index and view.index.table_id == table.id:
            statements.append(_aggregate_index(table, view, view.index))
    return statements


def for_view(view: View, columns: Iterable[str] = ()) -> list[str]:
    """Return the statements for a view. A materialized one needs the names of its `columns`."""
    parts = ["CREATE MATERIALIZED VIEW" if view.materialization else "CREATE VIEW", _name(view)]
    parts += [f"({identifiers(view.aliases)})"] * bool(view.aliases)
    if view.materialization and (order := view.materialization.cluster_by):
        names = dict(enumerate(map(identifier, columns), 1))
        parts.append(f"CLUSTER BY {ddl.key_list(order, names)}")
    return [f"{' '.join(parts)} AS\n{view.sql}", *ddl.comments_on(view, _name(view))]


def properties_of(table: Table) -> dict[str, Option]:
    """Return the table's properties as WITH (...) takes them, its merge properties included."""
    found = dict(table.properties)
    if "retention" in found:
        found["retention"] = f"{table.retention:f}".rstrip("0").rstrip(".") + " seconds"
    if (key := table.primary_key) and key.engine:
        found["merge_engine"] = key.engine.value
        if table.sequence_column:
            found["sequence_field"] = table.sequence_column.name
        for id_, function in key.functions.items():
            found[f"fields.{table.columns_by_id[id_].name}.aggregate-function"] = function
    return found


def _name(relation: Relation) -> str:
    return identifier(*[relation.schema] * (relation.schema != DEFAULT_SCHEMA), relation.name)


def _table(definitions: Definitions, table: Table) -> str:
    elements = [_column(table, each) for each in table.columns]
    if table.primary_key:
        elements.append(f"PRIMARY KEY {ddl.column_list(table, table.primary_key.column_ids)}")
    for each in table.constraints:
        is_foreign = each.kind is ConstraintKind.FOREIGN_KEY
        parent = definitions.table(each.parent_id or table.id) if is_foreign else None
        text = ddl.constraint_definition(table, each, parent)
        elements.append(text + " NOT ENFORCED" * (not each.is_enforced))
    listed = sequence_calls.with_names(",\n    ".join(elements))
    lines, names = [f"CREATE TABLE {_name(table)} (\n    {listed}\n)"], _column_names(table)
    if table.partition_by:
        fields = (
            f"{each.period}({names[each.column_id]})" if each.period else names[each.column_id]
            for each in table.partition_by
        )
        lines.append(f"PARTITIONED BY ({', '.join(fields)})")
    if table.cluster_by:
        lines.append(f"CLUSTER BY {ddl.key_list(table.cluster_by, names)}")
    lines += _storage(table.text_format)
    header = {n: v for n, v in table.text_format.items() if n == hive.HEADER_LINES}
    if properties := properties_of(table) | header:
        lines.append(f"WITH {_options(properties)}")
    return "\n".join(lines)


def _column(table: Table, column: Column) -> str:
    if not (column.identity and (handle := sequence_calls.drawn_from(column.default or ""))):
        return ddl.column_definition(column, table.columns)
    options = sequence_calls.read_handle(handle)[2].as_options()
    generated = f"GENERATED {column.identity} AS IDENTITY ({options})"
    return f"{identifier(column.name)} {column.type.text} {generated}"


def _external(table: Table) -> str:
    source = table.external
    assert source is not None
    text = f"CREATE EXTERNAL TABLE {_name(table)} FROM {literal(source.location)}"
    text += f" FORMAT {source.format}"
    return f"{text} WITH {_options({'catalog': source.catalog})}" if source.catalog else text


def _index(table: Table, index: Index) -> Iterator[str]:
    keys, name = ddl.index_keys(table, index), identifier(index.name)
    if index.hive:
        parts = [f"CREATE INDEX {name} ON TABLE {_name(table)} {keys} AS {_hive_text(index.kind)}"]
        parts += ["WITH DEFERRED REBUILD"] * (index.only_for is not None)
        yield " ".join([*parts, *_hive_clauses(table, index, index.hive)])
    else:
        parts = [f"CREATE {'UNIQUE ' * index.is_unique}INDEX {name} ON {_name(table)}"]
        parts += [f"USING {index.kind}"] * (index.kind != "sorted") + [keys]
        if index.include is not None and not index.is_summary:
            included = [each for each in index.include if each in table.columns_by_id]
            parts.append(f"INCLUDE {ddl.column_list(table, included or sorted(index.input_ids))}")
        yield " ".join(parts + [f"WITH {_options(index.options)}"] * bool(index.options))
    if index.comment is not None:
        qualified = identifier(table.schema, index.name)
        yield f"COMMENT ON INDEX {qualified} IS {literal(index.comment)}"


def _hive_clauses(table: Table, index: Index, clauses: HiveClauses) -> Iterator[str]:
    if clauses.properties:
        yield f"IDXPROPERTIES {_options(clauses.properties)}"
    if index.is_summary:
        yield f"IN TABLE {identifier(clauses.table_name)}"
    if index.is_summary and (ids := [i for i in clauses.partition_ids if i in table.columns_by_id]):
        yield f"PARTITIONED BY {ddl.column_list(table, ids)}"
    if clauses.storage:
        yield f"TBLPROPERTIES {_options(clauses.storage)}"
    if clauses.location:
        yield f"LOCATION {_hive_text(clauses.location)}"
    if clauses.comment is not None:
        yield f"COMMENT {_hive_text(clauses.comment)}"


def _aggregate_index(table: Table, view: View, index: AggregateIndex) -> str:
    parts = [f"CREATE INDEX {identifier(index.name)} ON TABLE {_name(table)}"]
    parts += [f"({identifiers(index.keys)}) AS 'aggregate'"]
    parts += ["WITH DEFERRED REBUILD"] * index.is_deferred
    parts += [f"IDXPROPERTIES {_options(index.properties)}"] * bool(index.properties)
    parts += [f"IN TABLE {identifier(view.name)}"]
    parts += [f"PARTITIONED BY ({identifiers(index.partition_by)})"] * bool(index.partition_by)
    parts += [f"COMMENT {_hive_text(index.comment or '')}"] * (index.comment is not None)
    return " ".join(parts)


def _storage(text_format: Mapping[str, str]) -> Iterator[str]:
    phrases = {**hive.DELIMITERS, "NULL DEFINED AS": hive.NULL_TEXT}
    # A delimiter that is a digit is given by its code, since it would be read as one.
    delimiters = [
        f"{phrase} {_hive_text(str(ord(text)) if text.isdigit() and ' BY' in phrase else text)}"
        for phrase, name in phrases.items()
        if (text := text_format.get(name)) is not None
    ]
    if delimiters:
        yield " ".join(["ROW FORMAT DELIMITED", *delimiters])
    if hive.STORED_AS in text_format:
        yield f"STORED AS {text_format[hive.STORED_AS]}"


def _hive_text(text: str) -> str:
    """Return a string literal for a clause of Hive's, in which a backslash starts an escape."""
    return literal("".join(f"\\{ord(c):03o}" if c < " " or c == "\\" else c for c in text))


def _column_names(table: Table) -> dict[int, str]:
    return {each.id: identifier(each.name) for each in table.columns}


def _options(options: Mapping[str, Option]) -> str:
    pairs = (f"{literal(name)} = {literal(value)}" for name, value in options.items())
    return f"({', '.join(pairs)})"
