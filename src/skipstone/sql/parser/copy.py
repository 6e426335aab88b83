"""Parses COPY ... FROM and COPY ... TO."""

from collections.abc import Mapping
from dataclasses import replace

from skipstone.common.identifiers import fold_case
from skipstone.errors import NotSupportedError
from skipstone.model.schema.definitions import Option
from skipstone.sql import ast_statements as st
from skipstone.sql.codegen.copy_options import as_expression
from skipstone.sql.lexer.parameters import parameters_in
from skipstone.sql.lexer.tokenizer import TokenReader
from skipstone.sql.parser import clauses
from skipstone.sql.quoting import identifier, identifiers, literal


def parse_copy(reader: TokenReader) -> st.Statement:
    """Parse COPY into a `CopyFrom` or a `CopyTo`."""
    reader.expect("COPY")
    if reader.sees("FROM DATABASE"):
        raise NotSupportedError("COPY FROM DATABASE is not supported.")
    if reader.accept("("):
        query = reader.until(")")
        reader.expect(") TO")
        return _copy_to(reader, query)
    table = reader.name()
    columns = clauses.column_names(reader)
    if reader.accept("TO"):
        query = f"SELECT {identifiers(columns) if columns else '*'} FROM {identifier(*table)}"
        return replace(_copy_to(reader, query), table=None if columns else table)
    if not reader.accept("FROM"):
        reader.fail("FROM or TO")
    path = None
    if reader.accept("$"):
        reader.next()
    elif reader.peek().kind in ("string", "quoted"):
        path = reader.next().value
    elif not reader.accept("?"):
        reader.fail("a path in quotes")
    return st.CopyFrom(reader.text, table, columns, path, parse_copy_options(reader))


def parse_copy_options(reader: TokenReader) -> Mapping[str, st.CopyOption]:
    """Read the options that end a COPY, with or without brackets."""
    reader.accept("WITH")
    options: Mapping[str, st.CopyOption] = (
        clauses.named_values(reader, _value) if reader.sees("(") else _bare_options(reader)
    )
    reader.finish()
    return options


def _value(reader: TokenReader) -> st.CopyOption:
    """Read an option's value, which may be a list in either kind of brackets."""
    if reader.accept("*"):
        return "*"
    if not (reader.accept("[") or reader.accept("(")):
        return clauses.option_value(reader)
    items = reader.comma_list(lambda: str(clauses.option_value(reader)))
    if not reader.accept("]"):
        reader.expect(")")
    return items


def _copy_to(reader: TokenReader, query: str) -> st.CopyTo:
    """Parse what follows TO: the destination, and options that stay text."""
    start = reader.peek().start
    if reader.accept("("):
        target = as_expression(reader.expression(")"))
        reader.expect(")")
    elif parameters := reader.peek().text in ("?", "$") and parameters_in(reader.rest()):
        target = parameters[0]
        reader = TokenReader(reader.text, start + len(target))
    elif reader.peek().kind == "string":
        target = reader.next().text
    else:
        target = literal("/dev/stdout" if reader.accept("STDOUT") else ".".join(reader.name()))
    clauses.without_query(reader.text[start:], "A destination")
    return st.CopyTo(reader.text, query, target, reader.until())


def _bare_options(reader: TokenReader) -> dict[str, Option]:
    """Read options in PostgreSQL's older form, such as `CSV HEADER DELIMITER ';'`."""
    options: dict[str, Option] = {}
    while reader.peek().kind == "word":
        name = fold_case(reader.next().text)
        reader.accept("AS")
        if name == "csv":
            options["format"] = name
        elif name == "force" and reader.accept("QUOTE *"):
            options["force_quote"] = "*"
        else:
            options[name] = reader.next().value if reader.peek().kind == "string" else True
    return options
