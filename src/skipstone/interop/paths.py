"""Finds the files that a path, a pattern or a folder names.

Each file comes with its partition: the values of the Hive-style `key=value` folders above it.
"""

from __future__ import annotations

import glob
import logging
import os
import re
from collections.abc import Iterator
from itertools import takewhile
from urllib.parse import unquote

from skipstone.errors import NotSupportedError, OperationalError
from skipstone.model.schema.partitions import NULL_NAME
from skipstone.store.backend.external_files import ExternalFiles, FileInfo, is_pipe, is_remote

_log = logging.getLogger("skipstone")

STANDARD_INPUT = "-"
DELTA_LOG = "_delta_log"
Partition = dict[str, str | None]

_ENDING = re.compile(
    r"\.(csv|tsv|txt|json|jsonl|ndjson|parquet|parq|pq|xls[xm])(\.(gz|zst|bz2|lz4|xz|zip))?$",
    re.IGNORECASE,
)
_FORMATS = {"txt": "csv", "ndjson": "jsonl", "parq": "parquet", "pq": "parquet", "xlsm": "xlsx"}
_NOTES = re.compile(
    r"(readme|license|notice|changelog)(\..*)?|thumbs\.db|desktop\.ini"
    r"|.*\.(md|rst|html|pdf|png|jpe?g|log|crc|md5|sha[0-9]+|ya?ml|toml|py|sh|sql|ipynb)",
    re.IGNORECASE,
)


def is_file(name: str) -> bool:
    """Whether a name in FROM, which names no table, is for the loader."""
    is_path = format_by_ending(name) is not None or "/" in name
    return is_remote(name) or (is_path and "://" not in name)


def format_by_ending(path: str) -> str | None:
    match = _ENDING.search(path.lower())
    return _FORMATS.get(match[1], match[1]) if match else None


def exists(external_files: ExternalFiles, pattern: str) -> bool:
    path = os.path.expanduser(pattern)
    return os.path.exists(path) or bool(
        external_files.matching_files(path) or external_files.list_names(path)
    )


def expand(external_files: ExternalFiles, pattern: str) -> dict[FileInfo, Partition]:
    """Return the files of a load, with their partitions. Raise if there is none."""
    path = os.path.expanduser(pattern)
    if pattern == STANDARD_INPUT or is_pipe(path):
        return {FileInfo(path, 0, 0): {}}
    if "://" in path and not is_remote(path):
        raise NotSupportedError("A file is on a local disk, or at s3://bucket/path.")
    if not (found := files_at(external_files, path)):
        raise OperationalError(f'No file matches "{pattern}".')
    return found


def files_at(
    external_files: ExternalFiles, path: str, is_thorough: bool = True
) -> dict[FileInfo, Partition]:
    """Return the data files that a path names, with their partitions.

    A file that is named by itself has no partition, wherever it lies. Among several files, an empty
    one is left out: it is a marker, or its writer has only just opened it.

    Args:
        is_thorough: Also refuse the files of a Delta or Iceberg table, and give a notice for each
            `.log` file that is left out.
    """
    if named := external_files.file_info(path):
        return {named: {}}
    root = root_of(path)
    if is_thorough:
        _check_no_table(external_files, root)
    if root == path.rstrip("/"):
        is_there = is_remote(path) or os.path.isdir(path)
        found = list(_data_files(external_files, path, is_thorough)) if is_there else []
    else:
        found = [
            each
            for each in external_files.matching_files(path)
            if not _is_hidden_under(root, each.path)
        ]
    return {each: _partition_of(each.path, root) for each in found if each.size}


def root_of(pattern: str) -> str:
    """Return the folder in which all the matches of a pattern lie."""
    parts = pattern.rstrip("/").split("/")
    fixed = parts if os.path.exists(pattern) else takewhile(lambda p: not glob.has_magic(p), parts)
    return "/".join(fixed)


def table_format(external_files: ExternalFiles, folder: str) -> str | None:
    """Return "delta" or "iceberg" if the folder is such a table, and otherwise None."""
    names = external_files.list_names(folder or ".")
    if DELTA_LOG in names:
        return "delta"
    inner = (
        external_files.list_names(os.path.join(folder, "metadata")) if "metadata" in names else []
    )
    return "iceberg" if any(".metadata.json" in name for name in inner) else None


def _check_no_table(external_files: ExternalFiles, root: str) -> None:
    """Refuse a folder that is a Delta or Iceberg table, or a partition of one."""
    above = "/".join(_above_partitions(root.split("/")))
    for folder in dict.fromkeys([root, above, above.removesuffix("/data")]):
        if kind := table_format(external_files, folder):
            raise _is_a_table(folder or ".", kind)


def _is_a_table(folder: str, kind: str) -> NotSupportedError:
    return NotSupportedError(
        f'"{folder}" is a table of {kind.capitalize()}, and not all its files are rows of it. '
        "Give that folder to CREATE EXTERNAL TABLE."
    )


def _data_files(
    external_files: ExternalFiles, folder: str, is_thorough: bool
) -> Iterator[FileInfo]:
    """Yield the files at any depth, without those that Hadoop hides or notes like README.md."""

    def enters(parent: str, name: str) -> bool:
        if name == DELTA_LOG:
            raise _is_a_table(parent, "delta")
        return not _is_hidden(name)

    for entry in external_files.walk(folder, enters):
        name = entry.path.rpartition("/")[2]
        if name.startswith((".", "_", "~$")):  # the last is Excel's lock on an open workbook
            continue
        is_note = _NOTES.fullmatch(name) and (".txt" in name.lower() or not format_by_ending(name))
        if not is_note:
            yield entry
        elif is_thorough and name.lower().endswith(".log"):
            _log.warning('Left out "%s". If it has rows, name the files by a pattern.', entry.path)


def _is_hidden(folder: str) -> bool:
    """Whether Hadoop hides a folder of this name. It does not hide `_key=value`."""
    return folder.startswith((".", "_")) and "=" not in folder


def _is_hidden_under(root: str, path: str) -> bool:
    return any(map(_is_hidden, path[len(root) :].split("/")[:-1]))


def _above_partitions(parts: list[str]) -> list[str]:
    """Return a path's parts without the `key=value` folders in which it ends."""
    return parts[: len(parts) - sum(1 for _ in takewhile(lambda p: "=" in p, reversed(parts)))]


def _partition_of(path: str, root: str) -> Partition:
    """Return the values of the `key=value` folders above a file.

    Those below `root` count, and so do those in which `root` itself ends.
    """
    if "=" not in path:
        return {}
    below = path[len("/".join(_above_partitions(root.split("/")))) :]
    pairs = (part.partition("=") for part in below.split("/")[:-1])
    return {
        unquote(key): None if value == NULL_NAME else unquote(value)
        for key, is_pair, value in pairs
        if key and is_pair
    }
