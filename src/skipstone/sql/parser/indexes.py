"""Parses CREATE INDEX and ALTER INDEX, in DuckDB's form and in Hive's."""

from __future__ import annotations

from dataclasses import replace

from skipstone.common.identifiers import fold_case
from skipstone.sql import ast_statements as st
from skipstone.sql.lexer.tokenizer import TokenReader
from skipstone.sql.parser import clauses, hive

_HIVE_PACKAGE = "org.apache.hadoop.hive.ql.index."
_HIVE_CLASSES = {
    f"{_HIVE_PACKAGE}compact.compactindexhandler": "compact",
    f"{_HIVE_PACKAGE}bitmap.bitmapindexhandler": "bitmap",
    f"{_HIVE_PACKAGE}aggregateindexhandler": "aggregate",
}


def parse_create_index(reader: TokenReader, or_replace: bool) -> st.CreateIndex:
    """Parse CREATE INDEX, from after the word INDEX."""
    if_not_exists = reader.accept("IF NOT EXISTS")
    if reader.sees("ON"):
        reader.fail("the index's name")
    name = (reader.identifier(),)
    reader.expect("ON")
    is_hive_form = reader.accept("TABLE")
    table = reader.name()
    kind = fold_case(reader.identifier()) if not is_hive_form and reader.accept("USING") else ""
    kind = "sorted" if kind == "art" else kind  # DuckDB's index for lookups
    keys = reader.bracketed_list(lambda: clauses.index_key(reader))
    statement = st.CreateIndex(
        reader.text, name, or_replace, if_not_exists, table, kind or "sorted", keys, None, {}
    )
    if is_hive_form or (not kind and reader.sees("AS")):
        reader.expect("AS")
        handler = fold_case(hive.string(reader))
        kind = _HIVE_CLASSES.get(handler, handler)
        statement = replace(statement, kind=kind, hive=_hive_clauses(reader))
    else:
        include = reader.bracketed_list(reader.identifier) if reader.accept("INCLUDE") else None
        options = clauses.options(reader) if reader.accept("WITH") else {}
        statement = replace(statement, include=include, options=options)
    reader.finish()
    return statement


def parse_alter_index(reader: TokenReader) -> st.Statement:
    """Parse ALTER INDEX, from after the word INDEX."""
    name = reader.name()
    table = reader.name() if reader.accept("ON") else None
    statement: st.Statement
    if reader.accept("SET IDXPROPERTIES"):
        statement = st.SetIndexProperties(reader.text, name, table, clauses.options(reader))
    else:
        partition = clauses.partition(reader)
        if not reader.accept("REBUILD"):
            reader.fail("REBUILD or SET IDXPROPERTIES")
        statement = st.RebuildIndex(reader.text, name, table, partition)
    reader.finish()
    return statement


def _hive_clauses(reader: TokenReader) -> st.HiveIndex:
    """Read Hive's clauses. WITH DEFERRED REBUILD comes first, and the rest in any order."""
    found = st.HiveIndex(is_deferred=reader.accept("WITH DEFERRED REBUILD"))
    while True:
        if reader.accept("IDXPROPERTIES"):
            found = replace(found, properties={**found.properties, **clauses.options(reader)})
        elif found.table is None and reader.accept("IN TABLE"):
            found = replace(found, table=reader.name())
        elif found.partition_by is None and reader.accept("PARTITIONED BY"):
            found = replace(found, partition_by=reader.bracketed_list(reader.identifier))
        elif found.location is None and reader.accept("LOCATION"):
            found = replace(found, location=hive.local_path(hive.string(reader)))
        elif found.comment is None and reader.accept("COMMENT"):
            found = replace(found, comment=hive.string(reader))
        elif reader.accept("TBLPROPERTIES"):
            found = replace(found, storage={**found.storage, **clauses.options(reader)})
        elif (storage := hive.storage_clause(reader)) is not None:
            found = replace(found, storage={**found.storage, **storage})
        else:
            return found
