"""Parses CREATE, and REFRESH MATERIALIZED VIEW.

Schemas, views, materialized views, clones and temporary objects are parsed here. For tables,
external tables, indexes and all else, `parse_create` hands over to other modules.
"""

from dataclasses import replace

from skipstone.common.identifiers import TEMP, Name, fold_case
from skipstone.errors import NotSupportedError, ProgrammingError
from skipstone.sql.ast_statements import (
    CloneTable,
    CreateMaterializedView,
    CreateSchema,
    CreateTableLike,
    CreateTemporary,
    CreateView,
    RefreshView,
    SortColumnSpec,
    Statement,
)
from skipstone.sql.lexer.tokenizer import TokenReader
from skipstone.sql.parser import accounts, admin, clauses, schema_objects
from skipstone.sql.parser.create_table import parse_table
from skipstone.sql.parser.external import parse_external_table
from skipstone.sql.parser.indexes import parse_create_index
from skipstone.sql.parser.time_travel import at_clause


def parse_materialized_view(
    reader: TokenReader, name: Name, or_replace: bool, if_not_exists: bool
) -> CreateMaterializedView:
    """Parse what follows the name in CREATE MATERIALIZED VIEW."""
    aliases = clauses.column_names(reader) or ()
    keys: tuple[SortColumnSpec, ...] = ()
    if reader.accept("CLUSTER BY"):
        keys = clauses.sort_columns(reader) if reader.sees("(") else (clauses.sort_column(reader),)
    reader.expect("AS")
    reader.rest()  # fails if no query follows
    query = reader.until("WITH NO DATA", "WITH DATA", "CLUSTER BY")
    if reader.sees("CLUSTER BY"):
        reader.fail("CLUSTER BY before AS")
    with_data = not reader.accept("WITH NO DATA")
    reader.accept("WITH DATA")
    reader.finish()
    return CreateMaterializedView(
        reader.text, name, or_replace, if_not_exists, aliases, query, keys, with_data
    )


def parse_refresh(reader: TokenReader) -> RefreshView:
    reader.expect("REFRESH MATERIALIZED VIEW")
    if reader.peek(1).kind != "end":
        reader.accept("CONCURRENTLY")  # ignored, since a refresh never makes a reader wait
    name, in_full = reader.name(), reader.accept("FULL")
    reader.finish()
    return RefreshView(reader.text, name, in_full)


def parse_create(reader: TokenReader) -> Statement:
    """Parse any statement that starts with CREATE."""
    reader.expect("CREATE")
    or_replace = reader.accept("OR REPLACE")
    temporary = any(map(reader.accept, ("TEMP", "TEMPORARY", "LOCAL TEMP", "LOCAL TEMPORARY")))
    if (is_unique := reader.accept("UNIQUE INDEX")) or reader.accept("INDEX"):
        return replace(parse_create_index(reader, or_replace), is_unique=is_unique)
    if not temporary and reader.accept("WAREHOUSE"):
        return admin.parse_create_warehouse(reader, or_replace)
    if not (temporary or or_replace) and reader.peek().keyword in accounts.KINDS:
        return accounts.parse_create(reader)
    if temporary and (reader.accept("MACRO") or reader.accept("FUNCTION")):
        reader.accept("IF NOT EXISTS")
        return CreateTemporary(reader.text, reader.name(), is_macro=True)
    if reader.peek().kind != "word":
        reader.fail("TABLE, VIEW, INDEX or SCHEMA")
    is_materialized = reader.sees("MATERIALIZED VIEW") and reader.accept("MATERIALIZED")
    is_external = reader.sees("EXTERNAL TABLE") and reader.accept("EXTERNAL")
    kind = reader.next().keyword.replace("DATABASE", "SCHEMA")
    if kind in accounts.KINDS:
        raise NotSupportedError(f"CREATE {kind} takes neither OR REPLACE nor TEMP.")
    if kind not in ("TABLE", "VIEW", "SCHEMA", *schema_objects.KINDS):
        raise NotSupportedError(
            f"CREATE {kind} is not supported. A lake holds tables, views, indexes, sequences, "
            "types, macros and schemas."
        )
    if_not_exists = reader.accept("IF NOT EXISTS")
    if or_replace and if_not_exists:
        raise ProgrammingError("OR REPLACE and IF NOT EXISTS contradict each other. Use one.")
    name = reader.name()
    if kind == "SCHEMA":
        if any(map(reader.sees, ("COMMENT", "LOCATION", "WITH DBPROPERTIES"))):
            raise NotSupportedError("A database has only a name. Leave out what follows it.")
        reader.finish()
        return CreateSchema(reader.text, name, or_replace, if_not_exists)
    temporary = temporary or (len(name) > 1 and fold_case(name[0]) == TEMP)
    if object_kind := schema_objects.KINDS.get(kind):
        if temporary:
            raise NotSupportedError(f"A {object_kind.noun} cannot be temporary. Leave out TEMP.")
        flags = or_replace, if_not_exists
        return schema_objects.parse_create_object(reader, object_kind, name, *flags)
    if is_external:
        if temporary:
            raise NotSupportedError("An external table cannot be temporary.")
        return parse_external_table(reader, name, or_replace, if_not_exists)
    if is_materialized:
        if temporary:
            raise NotSupportedError("A materialized view cannot be temporary.")
        return parse_materialized_view(reader, name, or_replace, if_not_exists)
    if kind == "VIEW":
        aliases = clauses.column_names(reader) or ()
        reader.expect("AS")
        query = reader.rest()
        return CreateView(reader.text, name, or_replace, if_not_exists, aliases, query, temporary)
    if temporary:
        return _temporary_table(reader, name)
    if reader.accept("CLONE"):
        source, at = reader.name(), at_clause(reader)
        reader.finish()
        return CloneTable(reader.text, name, or_replace, if_not_exists, source, at)
    if reader.accept("LIKE"):
        source = reader.name()
        reader.finish()
        return CreateTableLike(reader.text, name, or_replace, if_not_exists, source)
    return parse_table(reader, name, or_replace, if_not_exists)


def _temporary_table(reader: TokenReader, name: Name) -> CreateTemporary:
    if reader.sees("CLONE"):
        raise NotSupportedError("A clone cannot be temporary.")
    reader.until("AS")
    return CreateTemporary(reader.text, name, reader.rest() if reader.accept("AS") else None)
