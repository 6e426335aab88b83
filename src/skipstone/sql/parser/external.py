"""Parses CREATE EXTERNAL TABLE, REFRESH TABLE, PUBLISH and UNPUBLISH."""

import re

from skipstone.common.identifiers import Name, fold_case
from skipstone.errors import NotSupportedError, ProgrammingError
from skipstone.sql.ast_statements import CreateExternalTable, Publish, RefreshTable, Unpublish
from skipstone.sql.lexer.tokenizer import TokenReader
from skipstone.sql.parser import clauses

_FORMATS = ("parquet", "delta", "iceberg")


def parse_external_table(
    reader: TokenReader, name: Name, or_replace: bool, if_not_exists: bool
) -> CreateExternalTable:
    """Parse what follows the name in CREATE EXTERNAL TABLE."""
    if reader.sees("("):
        raise NotSupportedError(
            "An external table has the columns of its files: CREATE EXTERNAL TABLE e FROM 'folder'."
        )
    reader.expect("FROM")
    if reader.peek().kind != "string":
        reader.fail("a folder in quotes")
    location, format_ = reader.next().value, None
    if reader.accept("FORMAT"):
        if fold_case(reader.peek().value) not in _FORMATS:
            reader.fail("parquet, delta or iceberg")
        format_ = fold_case(reader.next().value)
    catalog = _catalog(reader, format_) if reader.accept("WITH") else None
    reader.finish()
    return CreateExternalTable(
        reader.text, name, or_replace, if_not_exists, location, format_, catalog
    )


def _catalog(reader: TokenReader, format_: str | None) -> str:
    """Read `(catalog = 'name')`, the only option of an external table, and return the name."""
    options = clauses.options(reader)
    catalog = options.pop("catalog", None)
    for option in options:
        raise ProgrammingError(
            f'An external table has no option "{option}", only "catalog". A catalog\'s address and '
            "credentials belong in PyIceberg's configuration."
        )
    if not (isinstance(catalog, str) and re.fullmatch(r"[\w. -]+", catalog)):
        raise ProgrammingError("Give a catalog by its name in PyIceberg's configuration.")
    if format_ not in (None, "iceberg"):
        raise ProgrammingError('The option "catalog" is only for FORMAT iceberg.')
    return catalog


def parse_refresh_table(reader: TokenReader) -> RefreshTable:
    reader.expect("REFRESH TABLE")
    name = reader.name()
    reader.finish()
    return RefreshTable(reader.text, name)


def parse_publish(reader: TokenReader) -> Publish | Unpublish:
    is_unpublish = reader.next().keyword == "UNPUBLISH"
    reader.expect("TABLE")
    name = reader.name()
    if not is_unpublish:
        reader.expect("AS ICEBERG")
    reader.finish()
    return Unpublish(reader.text, name) if is_unpublish else Publish(reader.text, name)
