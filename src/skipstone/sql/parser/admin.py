"""Parses the administrative statements: those of warehouses, the advisor, the cache and keys.

The parsers of CREATE, ALTER, DROP and USE WAREHOUSE start after the word WAREHOUSE, and that of
ALTER LAKE after LAKE. The others start at the statement's first word.
"""

import re

from skipstone.common.identifiers import fold_case
from skipstone.errors import ProgrammingError
from skipstone.model.schema.definitions import Option
from skipstone.sql.ast_statements import (
    AdviceBudget,
    Advise,
    AlterLake,
    AlterWarehouse,
    CacheTable,
    CreateWarehouse,
    DropWarehouse,
    Rekey,
    RotateKeys,
    RotateRoot,
    Set,
)
from skipstone.sql.lexer.tokenizer import TokenReader
from skipstone.sql.parser import clauses

_BUDGET = re.compile(r"([0-9]{1,15}(?:\.[0-9]{1,15})?) ?(x|b|([kmgt])(i?)b)", re.IGNORECASE)
_DEFAULT_BUDGET = AdviceBudget(3, is_factor=True)


def parse_create_warehouse(reader: TokenReader, or_replace: bool) -> CreateWarehouse:
    if (if_not_exists := reader.accept("IF NOT EXISTS")) and or_replace:
        raise ProgrammingError("OR REPLACE and IF NOT EXISTS contradict each other. Use one.")
    name = reader.identifier()
    options = clauses.options(reader) if reader.accept("WITH") else {}
    reader.finish()
    return CreateWarehouse(reader.text, name, or_replace, if_not_exists, options)


def parse_alter_warehouse(reader: TokenReader) -> AlterWarehouse:
    name, action = reader.identifier(), reader.peek().keyword
    if not any(map(reader.accept, ("SET", "SUSPEND", "RESUME IF SUSPENDED", "RESUME"))):
        reader.fail("SET, SUSPEND or RESUME")
    options = clauses.options(reader) if action == "SET" else {}
    reader.finish()
    return AlterWarehouse(reader.text, name, action, options)


def parse_drop_warehouse(reader: TokenReader) -> DropWarehouse:
    if_exists, name = reader.accept("IF EXISTS"), reader.identifier()
    reader.finish()
    return DropWarehouse(reader.text, name, if_exists)


def parse_use_warehouse(reader: TokenReader) -> Set:
    name = reader.identifier()
    reader.finish()
    return Set(reader.text, "warehouse", name)


def parse_advise(reader: TokenReader) -> Advise:
    reader.expect("ADVISE")
    has_table = not (reader.at_end or reader.sees("BUDGET") or reader.sees("APPLY"))
    table = reader.name() if has_table else None
    applies = reader.accept("APPLY")
    budget = _budget(reader) if reader.accept("BUDGET") else _DEFAULT_BUDGET
    applies = applies or reader.accept("APPLY")
    reader.finish()
    return Advise(reader.text, table, budget, applies)


def _budget(reader: TokenReader) -> AdviceBudget:
    if reader.peek().kind != "string" or not _BUDGET.fullmatch(reader.peek().value):
        reader.fail("a budget, such as '3x' or '20GB'")
    return parse_budget(reader.next().value)


def parse_budget(text: str) -> AdviceBudget:
    """Parse a factor such as 3x, or a size such as 20GB or 20GiB."""
    if not (match := _BUDGET.fullmatch(text)):
        raise ProgrammingError(
            f"A budget is a factor or a size, such as '3x' or '20GB', not {text}."
        )
    amount, unit, prefix = float(match[1]), match[2].lower(), (match[3] or "").lower()
    if unit == "x" and amount < 1:
        raise ProgrammingError("A budget counts the table itself, so it is at least '1x'.")
    power = "kmgt".index(prefix) + 1 if prefix else 0
    return AdviceBudget(amount * (1024 if match[4] else 1000) ** power, is_factor=unit == "x")


def parse_alter_lake(reader: TokenReader) -> AlterLake:
    settings: dict[str, Option | None]
    if reader.accept("RESET"):
        settings = dict.fromkeys(map(fold_case, reader.bracketed_list(reader.identifier)))
    else:
        reader.expect("SET")
        settings = {**clauses.options(reader)}
    reader.finish()
    return AlterLake(reader.text, settings)


def parse_cache(reader: TokenReader) -> CacheTable:
    reader.expect("CACHE TABLE")
    table = reader.name()
    reader.finish()
    return CacheTable(reader.text, table)


def parse_rotate(reader: TokenReader) -> RotateKeys | RotateRoot:
    if reader.accept("ROTATE ROOT KEY"):
        reader.expect("TO")
        if reader.peek().kind != "string":
            reader.fail("'file:PATH' or 'aws-kms:KEY_ID'")
        key = reader.next().value
        reader.finish()
        return RotateRoot(reader.text, key)
    reader.expect("ROTATE KEYS")
    table = reader.name() if reader.accept("FOR") else None
    reader.finish()
    return RotateKeys(reader.text, table)


def parse_rekey(reader: TokenReader) -> Rekey:
    reader.expect("REKEY")
    reader.accept("TABLE")
    table = None if reader.at_end else reader.name()
    reader.finish()
    return Rekey(reader.text, table)
