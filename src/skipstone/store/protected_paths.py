"""Decides whether Skipstone may write to a path that a user has named, as in COPY TO.

Skipstone may not write over a lake's own files. Other files can lie beside those, in the lake's
folder too. A lake's folder is recognized by its marker file, skipstone.json, so every lake is
protected. What a lake keeps elsewhere (a catalog, a key file, the cache) is protected once this
process has opened the lake.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from stat import S_ISREG

from skipstone.errors import NotSupportedError, ProgrammingError
from skipstone.store.backend.base import (
    ACCOUNTS,
    CATALOG_FILE,
    DATA,
    ICEBERG,
    MARKER,
    SPILL,
    SUMMARY_FILE,
)
from skipstone.store.backend.cache_quota import SCANS

_ID = "[0-9a-f]{32}"
# Letter case is ignored, as some file systems do.
_IN_A_LAKE = re.compile(
    f"({re.escape(MARKER)}|{re.escape(CATALOG_FILE)}).*|{DATA}|{ACCOUNTS}|{ICEBERG}|{SPILL}{_ID}",
    re.IGNORECASE,
)
_IN_A_CACHE = re.compile(f"[0-9a-f]{{40}}|used|{SCANS}|{SPILL}{_ID}", re.IGNORECASE)
_FILE_URL = re.compile("file:(//localhost|//)?(?=/)")
_URL = re.compile(r"[A-Za-z][\w+.-]*://")

_folders: dict[re.Pattern[str], set[Path]] = {}
"""For each pattern of protected names, the folders in which it applies."""


def protect_lake(folder: Path) -> None:
    """Protect a lake's own files, and the targets of those that are symbolic links."""
    _protect(folder, _IN_A_LAKE)
    for name in (DATA, ACCOUNTS, ICEBERG, CATALOG_FILE):
        if os.path.islink(folder / name):
            (protect_catalog if name == CATALOG_FILE else protect_file)(folder / name)


def protect_catalog(path: Path) -> None:
    """Protect a file of SQLite, with its companion files and the catalogs of other accounts."""
    for each in _path_variants(path):
        names = f"{re.escape(each.stem)}(-{_ID})?{re.escape(each.suffix)}"
        names += ".*" if each.suffix else "([-.].*)?"
        _protect(each.parent, re.compile(names, re.IGNORECASE))


def protect_file(path: Path) -> None:
    for each in _path_variants(path):
        _protect(each.parent, re.compile(re.escape(each.name), re.IGNORECASE))


def protect_cache(folder: Path) -> None:
    _protect(folder, _IN_A_CACHE)


def checked_destination(path: str, only_adds: bool = False) -> str:
    """Return the path to write to, with `~` and `file://` resolved, or raise if it is a lake's.

    Any other URL is refused too.

    Args:
        only_adds: The writer only adds files under new names of its own, so the path may be a
            folder that contains a lake. Otherwise it may overwrite or delete anything below it,
            and so the whole folder is searched.
    """
    if "\0" in path:
        raise ProgrammingError("A path cannot hold a NUL character.")
    local = os.path.expanduser(path[url.end() :] if (url := _FILE_URL.match(path)) else path)
    if _URL.match(local):
        raise NotSupportedError(
            f'Skipstone cannot write to S3, or to any URL such as "{path}". PUBLISH gives a table '
            "to others."
        )
    local = f"./{local}" if local.startswith("~") else local  # DuckDB would expand it
    target = Path(local)
    # DuckDB replaces an existing file by way of one with this name.
    temporary = [target.with_name(f"tmp_{target.name}")] if os.path.isfile(target) else []
    for each in (target, *temporary):
        if protected := _protected_at(each):
            raise ProgrammingError(
                f'Cannot write to "{path}": "{protected}" is a lake\'s own. Choose another path.'
            )
    if not only_adds and (
        protected := next(filter(None, map(_protected_below, _walk(target))), None)
    ):
        raise ProgrammingError(
            f'Cannot write to the folder "{path}": it holds "{protected}", which is a lake\'s own. '
            "Choose another folder."
        )
    return local


def _protect(folder: Path, names: re.Pattern[str]) -> None:
    _folders.setdefault(names, set()).add(folder.absolute())


def _path_variants(path: Path) -> set[Path]:
    """Return the path as written and with links followed, since the lake may use either."""
    return {Path(os.path.abspath(path)), Path(os.path.realpath(path))}


def _protected_at(path: Path) -> Path | None:
    """Return the protected file or folder that the path is, lies in, or is a link to."""
    ancestors = (each for variant in _path_variants(path) for each in (variant, *variant.parents))
    return next(filter(_is_protected, ancestors), None) or _hard_link_of(path)


def _protected_below(entry: Path) -> Path | None:
    """Return the protected file that an entry of a folder is, or leads to by a link."""
    if os.path.islink(entry):
        return _protected_at(entry) or next(filter(_is_protected, _walk(entry)), None)
    return entry if _is_protected(entry) else _hard_link_of(entry)


def _is_protected(path: Path) -> bool:
    name = path.name
    if _IN_A_LAKE.fullmatch(name) and os.path.exists(path.parent / MARKER):
        return True
    if name == SUMMARY_FILE and re.fullmatch(_ID, path.parent.name):  # in an index's LOCATION
        return True
    return any(
        _is_same(path.parent, folder)
        for names, folders in _folders.copy().items()
        if names is not _IN_A_LAKE and names.fullmatch(name)
        for folder in folders.copy()
    )


def _hard_link_of(path: Path) -> Path | None:
    """Return the protected file of which this path is a hard link, if there is one."""
    with suppress(OSError):
        if S_ISREG((stat := path.stat()).st_mode) and stat.st_nlink > 1:
            return next((each for each in _known_files() if _is_same(each, path)), None)
    return None


def _known_files() -> Iterator[Path]:
    for names, folders in _folders.copy().items():
        for folder in folders.copy():
            with suppress(OSError):
                for name in filter(names.fullmatch, os.listdir(folder)):
                    yield folder / name
                    yield from _walk(folder / name)


def _walk(folder: Path) -> Iterator[Path]:
    for parent, folders, files in os.walk(folder):
        yield from (Path(parent, name) for name in (*files, *folders))


def _is_same(one: Path, other: Path) -> bool:
    try:
        return one.samefile(other)
    except OSError:
        return False
