"""Parses RESTORE, UNDROP and VACUUM, and the clauses that name a version or a period."""

import re

from skipstone.errors import NotSupportedError, ProgrammingError
from skipstone.sql.ast_statements import AtClause, Restore, Undrop, Vacuum
from skipstone.sql.lexer.tokenizer import TokenReader

_UNITS = {"second": 1, "minute": 60, "hour": 3600, "day": 86_400, "week": 7 * 86_400}
_PERIOD = re.compile(rf"\s*([0-9]{{1,9}}(?:\.[0-9]+)?)\s*({'|'.join(_UNITS)})s?\s*", re.IGNORECASE)


def seconds_in(period: str) -> float:
    """Return the seconds in a period such as "7 days", or raise ProgrammingError."""
    if match := _PERIOD.fullmatch(period):
        return float(match[1]) * _UNITS[match[2].lower()]
    raise ProgrammingError(
        f"{period!r} is no period. Give a number of seconds, minutes, hours, days or weeks, as in "
        "'7 days'."
    )


def at_clause(reader: TokenReader) -> AtClause | None:
    """Read `AT (VERSION => value)` or `AT (TIMESTAMP => value)`, if that comes next."""
    if not reader.accept("AT ("):
        return None
    unit = _unit(reader)
    reader.expect("= >")
    value = reader.expression(")")
    reader.expect(")")
    return AtClause(unit, value)


def parse_restore(reader: TokenReader) -> Restore:
    reader.expect("RESTORE")
    reader.accept("TABLE")
    table = reader.name()
    reader.expect("TO")
    unit = _unit(reader)
    reader.accept("AS OF")
    return Restore(reader.text, table, AtClause(unit, reader.expression()))


def parse_undrop(reader: TokenReader) -> Undrop:
    reader.expect("UNDROP TABLE")
    table = reader.name()
    reader.finish()
    return Undrop(reader.text, table)


def parse_vacuum(reader: TokenReader) -> Vacuum:
    reader.expect("VACUUM")
    if reader.peek().keyword in ("ANALYZE", "ANALYSE", "FULL", "("):
        raise NotSupportedError("VACUUM takes a table, RETAIN and DRY RUN, and no other option.")
    is_bare = reader.at_end or reader.sees("DRY RUN")
    is_named = not is_bare and not (reader.sees("RETAIN") and reader.peek(1).kind != "end")
    table = reader.name() if is_named else None
    retention = None
    if reader.accept("RETAIN"):
        retention = seconds_in(reader.expression("DRY RUN").replace("'", ""))
    dry_run = reader.accept("DRY RUN")
    reader.finish()
    return Vacuum(reader.text, table, retention, dry_run)


def _unit(reader: TokenReader) -> str:
    if reader.peek().keyword not in ("VERSION", "TIMESTAMP"):
        reader.fail("VERSION or TIMESTAMP")
    return reader.next().keyword
