"""Parses Hive's syntax: its strings, storage clauses, PARTITION (...) and LOAD DATA."""

from __future__ import annotations

import re
from dataclasses import replace

from skipstone.common.identifiers import CATALOG, DEFAULT_SCHEMA, HIVE_DEFAULT, fold_case
from skipstone.errors import NotSupportedError, ProgrammingError
from skipstone.sql import ast_statements as st
from skipstone.sql.lexer.tokenizer import TokenReader, unescaped
from skipstone.sql.parser import clauses
from skipstone.sql.quoting import identifier, literal

STORED_AS = "stored_as"
SETTINGS = ("hive.", "mapred.", "mapreduce.", "tez.")
"""The prefixes of settings for Hive's own engine. They are accepted, and have no effect."""

DELIMITERS = {
    "FIELDS TERMINATED BY": "field.delim",
    "ESCAPED BY": "escape.delim",
    "COLLECTION ITEMS TERMINATED BY": "collection.delim",
    "MAP KEYS TERMINATED BY": "mapkey.delim",
    "LINES TERMINATED BY": "line.delim",
}
_FORMATS = ("TEXTFILE", "PARQUET", "ORC", "RCFILE", "SEQUENCEFILE", "AVRO", "JSONFILE")
NULL_TEXT, HEADER_LINES = "serialization.null.format", "skip.header.line.count"
STORAGE_PROPERTIES = frozenset({STORED_AS, NULL_TEXT, *DELIMITERS.values()})


def string(reader: TokenReader) -> str:
    """Read a string in single or double quotes, and resolve Hive's backslash escapes."""
    if not clauses.is_text(reader.peek()):
        reader.fail("a text in quotes")
    token = reader.next()
    return unescaped(token.text[1:-1]) if token.text[0] in "'\"" else token.value


def storage_clause(reader: TokenReader) -> dict[str, str] | None:
    """Read ROW FORMAT or STORED AS, if one comes next, as Hive's table properties.

    For example, `ROW FORMAT DELIMITED FIELDS TERMINATED BY ','` gives {"field.delim": ","}.
    """
    for phrase in ("STORED BY", "ROW FORMAT SERDE", "STORED AS INPUTFORMAT"):
        if reader.sees(phrase):
            raise NotSupportedError(
                f"{phrase} is not supported: it names a Java class, and Skipstone keeps its own "
                "files. Leave the clause out."
            )
    if reader.accept("STORED AS"):
        if reader.peek().keyword not in _FORMATS:
            reader.fail(f"one of {', '.join(_FORMATS)}")
        return {STORED_AS: reader.next().keyword}
    if not reader.accept("ROW FORMAT DELIMITED"):
        return None
    found = {}
    while phrase := next(filter(reader.accept, (*DELIMITERS, "NULL DEFINED AS")), ""):
        text = string(reader)
        found[DELIMITERS.get(phrase, NULL_TEXT)] = (
            _character(phrase, text) if phrase in DELIMITERS else text
        )
    return found


def destination(reader: TokenReader, overwrites: bool) -> st.PartitionSpec:
    """Read the optional `PARTITION (...)` and `IF NOT EXISTS` of an INSERT or LOAD DATA."""
    found = st.PartitionSpec(overwrites=overwrites)

    def field() -> None:
        nonlocal found
        name = reader.identifier()
        if reader.sees("="):
            value = st.PartitionFieldSpec(name), clauses.partition_value(reader)
            found = replace(found, fixed=(*found.fixed, value))
        else:
            found = replace(found, dynamic=(*found.dynamic, name))

    if reader.accept("PARTITION"):
        reader.bracketed_list(field)
    return replace(found, if_not_exists=overwrites and reader.accept("IF NOT EXISTS"))


def parse_load(reader: TokenReader) -> st.LoadData:
    if not reader.accept("LOAD DATA"):
        raise NotSupportedError("LOAD of an extension is not supported.")
    reader.accept("LOCAL")
    reader.expect("INPATH")
    if not clauses.is_text(reader.peek()):
        reader.fail("a path in quotes")
    path, overwrites = reader.next().value, reader.accept("OVERWRITE")
    reader.expect("INTO TABLE")
    table, partition_spec = reader.name(), destination(reader, overwrites)
    reader.finish()
    return st.LoadData(reader.text, table, local_path(path), partition_spec)


def parse_show_tables(reader: TokenReader) -> st.Query:
    """Parse `SHOW TABLES [IN schema] [[LIKE] 'pattern']` into a query.

    In the pattern, `*` and `%` stand for any text, `_` for any character, and `|` for "or".
    """
    reader.expect("SHOW TABLES")
    tables = "SHOW TABLES"
    if reader.accept("IN"):
        schema = reader.identifier()
        schema = DEFAULT_SCHEMA if fold_case(schema) == HIVE_DEFAULT else schema
        tables += f" FROM {identifier(CATALOG, schema)}"
    if reader.at_end:
        return st.Query(tables)
    reader.accept("LIKE")
    patterns = string(reader).replace("*", "%").split("|")
    tests = " OR ".join(f"name ILIKE {literal(each)}" for each in patterns)
    return st.Query(f"SELECT name FROM ({tables}) WHERE {tests} ORDER BY name")


def local_path(url: str) -> str:
    """Return the path of a `file:` URL, or a plain path as it is. Refuse any other URL."""
    path = re.sub(r"^file:(//)?(?=/)", "", url)
    if re.match("[A-Za-z][A-Za-z0-9+.-]+:/", path) or not path:
        raise NotSupportedError(f"'{url}' is not a path on this machine.")
    return path


def _character(phrase: str, text: str) -> str:
    """Return the one character of a delimiter. As in Hive, a number is a character's code."""
    character = chr(int(text)) if re.fullmatch("[0-9]{1,3}", text) and int(text) < 128 else text
    is_line_end = phrase.startswith("LINES")
    if len(character) != 1 or (character == "\n") != is_line_end:
        wanted = "'\\n'" if is_line_end else "one character, and no line end"
        raise ProgrammingError(f"{phrase} takes {wanted}, not {text!r}.")
    return character
