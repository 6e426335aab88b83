"""Limits on the size of statements and tables, checked before any time is spent on them."""

from skipstone.errors import NotSupportedError

MAX_STATEMENT_LENGTH = 64_000_000
MAX_NESTING = 1000
MAX_COLUMNS = 10_000


def check_length(characters: int) -> None:
    if characters > MAX_STATEMENT_LENGTH:
        raise NotSupportedError(
            f"A statement can have at most {MAX_STATEMENT_LENGTH:,} characters. Pass the data as "
            "a parameter, a data frame or a file."
        )


def check_nesting(depth: int) -> None:
    if depth > MAX_NESTING:
        raise NotSupportedError(f"Brackets can nest at most {MAX_NESTING:,} deep.")


def check_columns(count: int) -> None:
    if count > MAX_COLUMNS:
        raise NotSupportedError(f"A table can have at most {MAX_COLUMNS:,} columns.")
