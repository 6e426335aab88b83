"""Reads the files of Hive's LOAD DATA: Parquet, or delimited text that has no quotes.

The fields of a line fill the columns by position, as the table's ROW FORMAT says. No line is taken
for names, but the first `skip.header.line.count` lines of each file are skipped. Missing fields are
NULL, and an extra field that is not empty is an error.
"""

from __future__ import annotations

import glob
import os
from collections.abc import Mapping, Sequence

from skipstone.common.identifiers import fold_case
from skipstone.engine.cursor import EngineCursor
from skipstone.errors import NotSupportedError, OperationalError, ProgrammingError
from skipstone.interop.load.formats.parquet_reader import read_parquet
from skipstone.interop.load.line_chunks import MAX_LINE_BYTES
from skipstone.model.schema.definitions import Column
from skipstone.model.values.types import VARCHAR, SqlType
from skipstone.sql.parser.hive import HEADER_LINES, NULL_TEXT, STORED_AS
from skipstone.sql.quoting import exact_path, identifier, literal, literal_list
from skipstone.write.lossless_cast import cast_unchanged

_DEFAULTS = {
    "field.delim": "\x01", "collection.delim": "\x02", "mapkey.delim": "\x03", NULL_TEXT: "\\N",
    HEADER_LINES: "0", STORED_AS: "TEXTFILE",
}  # fmt: skip
# Options with which read_csv gives each line as one field: no real line has this delimiter.
_WHOLE_LINES = "delim = '\x1f\x1e\x1d\x1c', quote = '', escape = '', comment = '', header = false"


def hive_rows(
    cursor: EngineCursor, path: str, text_format: Mapping[str, str], columns: Sequence[Column]
) -> tuple[str, bool]:
    """Return a query of the files' rows, and whether it matches the columns by name."""
    form, paths = _DEFAULTS | dict(text_format), _files_at(path)
    if form[STORED_AS] == "PARQUET" or all(each.lower().endswith(".parquet") for each in paths):
        query, wanted = (
            f"FROM {read_parquet(paths)}",
            {fold_case(column.name) for column in columns},
        )
        return query, any(fold_case(name) in wanted for name, _ in cursor.columns(query) or ())
    if form[STORED_AS] != "TEXTFILE":
        raise NotSupportedError(f"LOAD DATA reads text and Parquet, not {form[STORED_AS]}.")
    if not (form[HEADER_LINES].isascii() and form[HEADER_LINES].isdecimal()):
        raise ProgrammingError(f"{HEADER_LINES} must be a whole number.")
    lines = (
        f"read_csv({literal_list(map(exact_path, paths))}, columns = {{'line': 'VARCHAR'}}, "
        f"{_WHOLE_LINES}, auto_detect = false, hive_partitioning = false, "
        f"skip = {form[HEADER_LINES]}, max_line_size = {MAX_LINE_BYTES})"
    )
    # With several columns a blank line is no row. With one, it is an empty value.
    present = "true" if len(columns) == 1 else "line IS NOT NULL"
    text = _Text(form)
    fields = text.split("coalesce(line, '')", form["field.delim"], len(columns))
    items = (
        f"{text.value(f'fields[{at}]', c)} AS {identifier(c.name)}"
        for at, c in enumerate(columns, 1)
    )
    return (
        f"SELECT {', '.join(items)} FROM (SELECT {fields} AS fields FROM {lines} WHERE {present})",
        True,
    )


def _files_at(path: str) -> list[str]:
    """Return the files that a path names. As in Hadoop, a folder's hidden files are left out."""
    path = os.path.expanduser(path)
    found = [path] if os.path.exists(path) else sorted(glob.glob(path))
    paths = []
    for each in found:
        names = sorted(os.listdir(each)) if os.path.isdir(each) else None
        paths += (
            [each] if names is None else [os.path.join(each, n) for n in names if n[0] not in "._"]
        )
    if not paths:
        raise OperationalError(f'There is no file at "{path}".')
    if others := [each for each in paths if not os.path.isfile(each)]:
        raise OperationalError(f'LOAD DATA reads files, and "{others[0]}" is none.')
    return paths


class _Text:
    """Writes the SQL that splits and converts Hive's text, for one ROW FORMAT.

    In each method, `text` is SQL.
    """

    def __init__(self, form: Mapping[str, str]) -> None:
        self._form = form
        self._escape = _pattern(form["escape.delim"]) if "escape.delim" in form else None

    def split(self, text: str, delimiter: str, most: int | None = None) -> str:
        """Return SQL for the list of a text's parts, cut at each delimiter not escaped.

        That SQL fails if a part after the first `most` is not empty. None sets no limit.
        """
        parts = f"string_split({text}, {_character(delimiter)})"
        if escape := self._escape:
            end, ended = _pattern(delimiter), f"{text} || {_character(delimiter)}"
            # An escape that ends the text escapes nothing, and stays.
            pattern = f"((?:{escape}.|[^{end}{escape}])*{escape}??){end}"
            parts = f"regexp_extract_all({ended}, {literal(pattern)}, 1)"
        if most is None:
            return parts
        failure = f"'More than {most} fields would lose some of: ' || to_json(left({text}, 200))"
        is_long = f"len({parts}) > {most} AND array_to_string({parts}[{most + 1}:], '') <> ''"
        return f"CASE WHEN {is_long} THEN error({failure}) ELSE {parts} END"

    def value(self, text: str, column: Column) -> str:
        """Return SQL for a field: a list, map or struct in its type, and else text or bytes."""
        type_, form = column.type, self._form
        children = [child for _, child in type_.children]
        if not children:
            return self._plain(text, type_)
        if any(child.children for child in children) or type_.id not in ("list", "map", "struct"):
            raise NotSupportedError(
                f'LOAD DATA cannot read column "{column.name}" from text: it is {type_.text}.'
            )

        def typed(part: str, child: SqlType) -> str:
            named = Column(0, column.name, "", child)
            given = child if child.id == "blob" else VARCHAR
            return f"CAST({cast_unchanged(self._plain(part, child), given, named)} AS {child.text})"

        most = len(children) if type_.id == "struct" else None
        items = f"if({text} = '', [], {self.split(text, form['collection.delim'], most)})"
        if type_.id == "struct":
            fields = (
                f"{identifier(n)} := {typed(f'{items}[{at}]', c)}"
                for at, (n, c) in enumerate(type_.children, 1)
            )
            value = f"struct_pack({', '.join(fields)})"
        elif type_.id == "list":
            value = f"list_transform({items}, lambda item: {typed('item', children[0])})"
        else:
            pair = self.split("item", form["mapkey.delim"], 2)
            entry = f"row({typed(f'{pair}[1]', children[0])}, {typed(f'{pair}[2]', children[1])})"
            value = f"map_from_entries(list_transform({items}, lambda item: {entry}))"
        return f"CASE WHEN {self._is_given(text)} THEN CAST({value} AS {type_.text}) END"

    def _plain(self, text: str, type_: SqlType) -> str:
        """Return SQL for a field that is not nested.

        An empty field is the empty string in a column of text or bytes, and NULL in any other.
        """
        value = text if type_.id in ("varchar", "blob") else f"nullif({text}, '')"
        if self._escape:
            value = f"regexp_replace({value}, {literal(self._escape + '(.)')}, '\\1', 'g')"
        value = f"encode({value})" if type_.id == "blob" else value
        return f"CASE WHEN {self._is_given(text)} THEN {value} END"

    def _is_given(self, text: str) -> str:
        """Return SQL for whether a field differs, byte for byte, from the text for NULL."""
        return f"encode({text}) <> encode({literal(self._form[NULL_TEXT])})"


def _character(character: str) -> str:
    return f"chr({ord(character)})"


def _pattern(character: str) -> str:
    """Return a regular expression for exactly this character."""
    return f"\\x{{{ord(character):x}}}"
