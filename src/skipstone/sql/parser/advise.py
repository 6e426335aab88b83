"""Parses ADVISE."""

import re

from skipstone.errors import ProgrammingError
from skipstone.sql.ast_statements import Advise, Budget
from skipstone.sql.lexer.tokenizer import TokenReader

_BUDGET = re.compile(r"([0-9]{1,15}(?:\.[0-9]{1,15})?) ?(x|b|([kmgt])(i?)b)", re.IGNORECASE)
_DEFAULT = Budget(3, is_factor=True)


def parse_advise(reader: TokenReader) -> Advise:
    reader.expect("ADVISE")
    has_table = not (reader.at_end or reader.sees("BUDGET") or reader.sees("APPLY"))
    table = reader.name() if has_table else None
    applies = reader.accept("APPLY")
    budget = _budget(reader) if reader.accept("BUDGET") else _DEFAULT
    applies = applies or reader.accept("APPLY")
    reader.finish()
    return Advise(reader.text, table, budget, applies)


def _budget(reader: TokenReader) -> Budget:
    if reader.peek().kind != "string" or not (match := _BUDGET.fullmatch(reader.peek().value)):
        reader.fail("a budget, such as '3x' or '20GB'")
    reader.next()
    amount, unit, prefix = float(match[1]), match[2].lower(), (match[3] or "").lower()
    if unit == "x" and amount < 1:
        raise ProgrammingError("A budget counts the table itself, so it is at least '1x'.")
    power = "kmgt".index(prefix) + 1 if prefix else 0
    return Budget(amount * (1024 if match[4] else 1000) ** power, is_factor=unit == "x")
