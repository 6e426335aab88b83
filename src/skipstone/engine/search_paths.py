"""Applies DuckDB's settings home_directory and file_search_path to paths that Skipstone opens."""

import os
from glob import glob

from skipstone.engine.cursor import EngineCursor


def in_home_directory(cursor: EngineCursor, path: str) -> str:
    """Return the path with its leading `~` replaced, if home_directory is set."""
    if path.partition("/")[0] == "~" and (home := _setting(cursor, "home_directory")):
        return home + path[1:]
    return path


def resolve_in_search_path(cursor: EngineCursor, path: str) -> list[str]:
    """Return the paths or glob patterns to read for one that the user gave.

    As in DuckDB, a relative path that matches nothing is tried in each folder of file_search_path.
    """
    path = in_home_directory(cursor, path)
    if path.startswith(("/", "~")) or "://" in path or _matches(path):
        return [path]
    folders = filter(None, _setting(cursor, "file_search_path").split(","))
    found = (os.path.join(in_home_directory(cursor, each), path) for each in folders)
    return list(filter(_matches, found)) or [path]


def _matches(path: str) -> bool:
    path = os.path.expanduser(path)
    return os.path.exists(path) or bool(glob(path, recursive=True))


def _setting(cursor: EngineCursor, name: str) -> str:
    return str(cursor.run("SELECT current_setting(?)", [name])[0][0] or "")
