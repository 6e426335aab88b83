"""Inspects and edits the options of COPY TO, which stay text for DuckDB to read.

They come in brackets, as in `(FORMAT csv, HEADER)`, or in PostgreSQL's older form, `CSV HEADER`.
"""

import re
from collections.abc import Iterator, Mapping

from skipstone.common.identifiers import fold_case
from skipstone.sql.codegen.exports import names_tsv
from skipstone.sql.lexer.tokenizer import TokenReader, tokenize
from skipstone.sql.quoting import identifier, literal

_ENDING = re.compile(r"\.(parquet|json|jsonl|ndjson|xlsx)(\.gz|\.zst)?$")
_FILE_NAME_OPTIONS = ("filename_pattern", "file_extension")
_FOLDER_OPTIONS = frozenset({"partition_by", "per_thread_output", "file_size_bytes"})
_DELIMITER_OPTIONS = frozenset({"delimiter", "delimiters", "delim", "sep", "separator"})
_REFORMATTING_OPTIONS = frozenset({
    "null", "nullstr", "dateformat", "date_format", "timestampformat",
    "timestamp_format", "partition_by", "order_by",
})  # fmt: skip


def export_format(path: str, options: str) -> str:
    """Return the format that COPY TO writes, such as "parquet". TSV counts as "csv".

    Return "" for CSV with an option, such as NULL, DATEFORMAT or PARTITION_BY, under which the
    query must not be rewritten by `for_csv`.
    """
    words = [fold_case(token.value) for token in tokenize(options)]
    format_ = _format(path, options).replace("tsv", "csv")
    return "" if format_ == "csv" and not _REFORMATTING_OPTIONS.isdisjoint(words) else format_


def writes_tabs(path: str, options: str) -> bool:
    """Whether COPY TO writes TSV: its delimiter says so, or else its format or its path."""
    if (format_ := _format(path, options)) not in ("csv", "tsv"):
        return False
    if (delimiter := _delimiter(options)) is not None:
        return delimiter in ("\t", "\\t")
    return format_ == "tsv" or names_tsv(path)


def tsv_options(path: str, options: str, quotes_all: bool) -> str | None:
    """Return the options that make DuckDB write TSV, or None if the COPY does not ask for TSV.

    DuckDB has no such format, so they describe CSV with tabs. `quotes_all` quotes every field.
    """
    if _format(path, options) != "tsv" and not writes_tabs(path, options):
        return None
    added = {} if _delimiter(options) is not None else {"delimiter": "'\t'"}
    if options and not written_options(options):  # PostgreSQL's older form
        appended = "".join(f" {name} {value}" for name, value in added.items())
        return f"{options}\n{appended}" + " FORCE QUOTE *" * quotes_all
    if _format(path, options) == "tsv" and written_options(options).keys() & _FOLDER_OPTIONS:
        added["file_extension"] = written_options(options).get("file_extension", "'tsv'")
    quoting = {"force_quote": "*"} if quotes_all else {}
    return in_brackets(written_options(options) | added | quoting | {"format": "csv"})


def in_brackets(options: Mapping[str, str]) -> str:
    """Return `(name value, ...)` for COPY, given the text of each option's value."""
    return f"({', '.join(f'{identifier(name)} {value}' for name, value in options.items())})"


def listed_columns(value: str) -> list[str]:
    """Return the names in the value of an option such as PARTITION_BY. A star stays as it is."""
    return [t.value for t in tokenize(value) if t.text not in ("(", ")", "[", "]", ",")]


def file_name_options(options: str) -> list[str]:
    """Return, as expressions, the options of COPY TO that become part of the files' paths."""
    given = _options_in(options)
    return [as_expression(value) for name, value in given if value and name in _FILE_NAME_OPTIONS]


def export_options(options: str) -> dict[str, str]:
    """Return the options of COPY TO, each with its value as an expression.

    Only those in brackets are found. One with no value has "true".
    """
    return {name: as_expression(value or "true") for name, value in _options_in(options)}


def written_options(options: str) -> dict[str, str]:
    """Return the options of COPY TO, each with its value as it is written.

    Only those in brackets are found, so the result is empty for PostgreSQL's older form.
    """
    return dict(_options_in(options))


def only_appends(options: str) -> bool:
    """Whether COPY TO has APPEND and no PARTITION_PATH, and so only adds files of new names."""
    names = {name for name, _ in _options_in(options)}
    return "append" in names and "partition_path" not in names


def _format(path: str, options: str) -> str:
    """Return the format that the options name, or else that the path's ending implies."""
    named = [
        fold_case(token.value) for token in tokenize(written_options(options).get("format", ""))
    ]
    ending = _ENDING.search(fold_case(path))
    return named[0] if named else ending[1] if ending else "csv"


def _delimiter(options: str) -> str | None:
    """Return the delimiter that the options give, in either form, or None if they give none."""
    if given := written_options(options):
        options = " ".join(f"delimiter {given[name]}" for name in given.keys() & _DELIMITER_OPTIONS)
    tokens = iter(tokenize(options))
    if not any(t.kind == "word" and fold_case(t.value) in _DELIMITER_OPTIONS for t in tokens):
        return None
    return next((token.value for token in tokens if token.kind in ("string", "quoted")), "")


def _options_in(options: str) -> Iterator[tuple[str, str]]:
    """Yield the name of each option of COPY TO in brackets, and the text of its value."""
    reader = TokenReader(options)
    reader.accept("WITH")
    more = reader.accept("(")
    while more and not reader.sees(")"):
        yield fold_case(reader.next().value), reader.until(",", ")")
        more = reader.accept(",")


def as_expression(value: str) -> str:
    """Return an option's value as an expression. In COPY, a lone name stands for its own text."""
    first, *rest = tokenize(value)
    return literal(first.value) if first.kind in ("word", "quoted") and not rest else value
