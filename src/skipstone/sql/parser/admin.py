"""Parses the statements of virtual warehouses, from after the word WAREHOUSE."""

from skipstone.errors import ProgrammingError
from skipstone.sql.ast_statements import AlterWarehouse, CreateWarehouse, DropWarehouse, Set
from skipstone.sql.lexer.tokenizer import TokenReader
from skipstone.sql.parser import clauses


def parse_create(reader: TokenReader, or_replace: bool) -> CreateWarehouse:
    if (if_not_exists := reader.accept("IF NOT EXISTS")) and or_replace:
        raise ProgrammingError("OR REPLACE and IF NOT EXISTS contradict each other. Use one.")
    name = reader.identifier()
    options = clauses.options(reader) if reader.accept("WITH") else {}
    reader.finish()
    return CreateWarehouse(reader.text, name, or_replace, if_not_exists, options)


def parse_alter(reader: TokenReader) -> AlterWarehouse:
    name, action = reader.identifier(), reader.peek().keyword
    if not any(map(reader.accept, ("SET", "SUSPEND", "RESUME IF SUSPENDED", "RESUME"))):
        reader.fail("SET, SUSPEND or RESUME")
    options = clauses.options(reader) if action == "SET" else {}
    reader.finish()
    return AlterWarehouse(reader.text, name, action, options)


def parse_drop(reader: TokenReader) -> DropWarehouse:
    if_exists, name = reader.accept("IF EXISTS"), reader.identifier()
    reader.finish()
    return DropWarehouse(reader.text, name, if_exists)


def parse_use(reader: TokenReader) -> Set:
    name = reader.identifier()
    reader.finish()
    return Set(reader.text, "warehouse", name)
