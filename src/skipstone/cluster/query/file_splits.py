"""Finds a query's calls of `read_parquet`, `read_csv` and `read_json`, and splits their files.

A split is a file, or a row group of a large Parquet file, that one worker can read alone. A call
gets splits only if reading them separately gives the same rows as the call does.
"""

from __future__ import annotations

import glob
import os
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from skipstone.cluster.tasks.task_inputs import FileRows, InputSplit
from skipstone.engine.cursor import EngineCursor
from skipstone.sql.lexer.token_tree import TokenTree
from skipstone.sql.quoting import exact_path, literal, literal_list
from skipstone.store.backend.external_files import is_remote

_READERS = ("READ_PARQUET", "READ_CSV", "READ_JSON", "READ_JSON_OBJECTS")
_BYTES_PER_ROW = 50  # a guess, used only to balance the work, where a file's rows are not counted
_LARGE_FILE_BYTES = 16 << 20


class FileCall(NamedTuple):
    """A call of a table function that reads a list of files.

    Attributes:
        options: The SQL of the arguments after that list.
        input_splits: Empty, unless calls on a few files at a time give the same rows as this call.
        bytes: The total size of the files, if there are splits.
    """

    text: TokenTree
    function: str
    options: str
    input_splits: Sequence[InputSplit] = ()
    bytes: int = 0


def file_calls(cursor: EngineCursor, query: TokenTree) -> Iterator[FileCall]:
    """Yield the query's calls that read files, each with its splits if it can have any.

    Splits need a literal list of files, and options that leave nothing to be inferred from all the
    files together. Nothing that can be read only once, such as a pipe, is opened here.
    """
    for phrase, at in query.walk():
        if phrase.keyword(at) in _READERS and (arguments := phrase.inside(at + 1)):
            call = FileCall(phrase[at : at + 2], phrase.keyword(at).lower(), arguments[2:].text)
            options = {each.keyword(0): each[2:].text.lower() for each in arguments.split()[1:]}
            listed = arguments.nodes[0].inner if arguments.has("[ ,") else None
            has_columns = "COLUMNS" in options or call.function not in ("read_csv", "read_json")
            if listed and has_columns and options.get("HIVE_PARTITIONING") == "false":
                call = _with_splits(cursor, call, listed.split())
            yield call


def _with_splits(cursor: EngineCursor, call: FileCall, items: Sequence[TokenTree]) -> FileCall:
    """Return the call with its splits, or unchanged unless each item names one ordinary file.

    A large Parquet file gets a split for each row group. Any other file is one split.
    """
    if any(len(each) > 1 or each.nodes[0].token.kind != "string" for each in items):
        return call
    patterns = [each.nodes[0].token.value for each in items]
    if all(map(is_remote, patterns)):
        sizes = [
            size for (size,) in cursor.run(f"SELECT size FROM read_blob({literal_list(patterns)})")
        ]
    else:
        paths = [os.path.realpath(path) for each in patterns for path in glob.glob(each)[:2]]
        if len(paths) != len(patterns) or not all(map(os.path.isfile, paths)):
            return call
        # A symbolic link keeps its own name, since the extension may give the compression.
        patterns = [exact_path(os.path.abspath(glob.glob(each)[0])) for each in patterns]
        is_per_process = any(each.startswith(("/dev/", "/proc/")) for each in patterns)
        sizes = [] if is_per_process else list(map(os.path.getsize, paths))
    is_parquet = call.function == "read_parquet"
    if len(sizes) != len(patterns) or (is_parquet and not _have_same_schema(cursor, patterns)):
        return call
    input_splits = []
    for pattern, size in zip(patterns, sizes, strict=True):
        if is_parquet and size > _LARGE_FILE_BYTES:
            input_splits += [
                InputSplit(pattern, len(r), [FileRows(pattern, r)])
                for r in _row_group_ranges(cursor, pattern)
            ]
        else:
            input_splits.append(
                InputSplit(pattern, size // _BYTES_PER_ROW + 1, [FileRows(pattern)])
            )
    return call._replace(input_splits=input_splits, bytes=sum(sizes))


def _have_same_schema(cursor: EngineCursor, patterns: Sequence[str]) -> bool:
    """Whether the Parquet files have one schema. If not, a call's first file affects the rest."""
    hashed = "file_name, hash(*COLUMNS(* EXCLUDE file_name)) AS field"
    fields = f"SELECT {hashed} FROM parquet_schema({literal_list(patterns)})"
    schemas = f"SELECT bit_xor(field) AS schema FROM ({fields}) GROUP BY file_name"
    return len(patterns) == 1 or cursor.run(f"SELECT count(DISTINCT schema) FROM ({schemas})") == [
        (1,)
    ]


def _row_group_ranges(cursor: EngineCursor, pattern: str) -> Iterator[range]:
    chunks = f"parquet_metadata({literal(pattern)})"
    groups = f"SELECT DISTINCT row_group_id, row_group_num_rows FROM {chunks}"
    ends = accumulate((rows for _, rows in sorted(cursor.run(groups)) if rows), initial=0)
    return (range(start, end) for start, end in pairwise(ends))
