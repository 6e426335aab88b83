"""Finds the files of a load, and makes each one readable by DuckDB more than once.

A pipe, another encoding than UTF-8, and a compression that DuckDB lacks are copied to a temporary
file.
"""

from __future__ import annotations

import bz2
import codecs
import io
import lzma
import mmap
import os
import re
import shutil
import sys
import zipfile
import zlib
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import IO

import pyarrow as pa

from skipstone.errors import DataError, NotSupportedError, OperationalError
from skipstone.interop import paths
from skipstone.interop.load.line_chunks import CHUNK_BYTES, MAX_LINE_BYTES, line_chunks
from skipstone.interop.load.options import UTF_8, FileOptions, how_to_give
from skipstone.store.backend.external_files import in_parallel, is_pipe
from skipstone.store.temp_files import TempFiles

_COMPRESSIONS = {
    b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"\x04\x22\x4d\x18": "lz4",
    b"\xfd7zXZ\x00": "xz", b"PK\x03\x04": "zip",
    **{b"BZh%d1AY" % level: "bz2" for level in range(1, 10)},
}  # fmt: skip
_READ_BY_DUCKDB = (None, "gzip", "zstd")
_DAMAGE = (OSError, EOFError, lzma.LZMAError, zipfile.BadZipFile, zlib.error, pa.ArrowException)
BOM = codecs.BOM_UTF8
_MARKS = {  # UTF-32's starts as UTF-16's does, so it comes first
    codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16", BOM: UTF_8,
}  # fmt: skip
_HIDDEN_IN_ZIP = re.compile(r"(^|/)(\.[^./]|__MACOSX/|thumbs\.db$|desktop\.ini$)", re.IGNORECASE)


@dataclass(frozen=True)
class InputFile:
    """One file of a load.

    Attributes:
        name: What messages call it.
        path: What DuckDB opens: the file itself, or a copy among the `temp_files`.
        partition: The values of the `key=value` folders above it.
    """

    name: str
    path: str
    temp_files: TempFiles
    format: str = ""
    compression: str | None = None
    partition: paths.Partition = field(default_factory=dict)

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Open the file, and decompress it as it is read."""
        with _translate_errors(self.name), ExitStack() as stack:
            file: IO[bytes] = stack.enter_context(self.temp_files.reader(self.path))
            if self.compression:
                file = stack.enter_context(self._unpacked(file))
            yield file

    def head(self, size: int) -> bytes:
        with self.open() as file:
            return file.read(size)

    def chunks(self, size: int = CHUNK_BYTES, encoding: str = UTF_8) -> Iterator[bytes]:
        """Yield its content piece by piece, unpacked and in UTF-8."""
        with self.open() as file:
            if encoding == UTF_8:
                yield from iter(partial(file.read, size), b"")
                return
            with _as_text(self, file, encoding) as text:
                yield text.read(size).removeprefix("\ufeff").encode()
                yield from map(str.encode, iter(partial(text.read, size), ""))

    def unpacked(self, encoding: str = UTF_8) -> InputFile:
        """Return this file without compression and in UTF-8, as a copy if need be."""
        if not self.compression and encoding == UTF_8:
            return self
        return self.copy_of(self.chunks(encoding=encoding))

    def copy_of(self, content: Iterable[bytes]) -> InputFile:
        """Write `content` to a temporary file, and return this input with those bytes."""
        with (
            _translate_errors(self.name),
            self.temp_files.writer(path := self.temp_files.new_path()) as copy,
        ):
            copy.writelines(content)
        return replace(self, path=path, compression=None)

    def mapped(self) -> bytes | mmap.mmap:
        """Return all the decompressed bytes, mapped into memory where that can be done."""
        with self.unpacked().open() as file, suppress(io.UnsupportedOperation, ValueError):
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        with self.open() as file:  # it is empty, or no file of the system's
            return file.read()

    def _unpacked(self, file: IO[bytes]) -> IO[bytes]:
        if self.compression == "zip":
            archive = zipfile.ZipFile(file)
            names = [name for name in archive.namelist() if not name.endswith("/")]
            names = [name for name in names if not _HIDDEN_IN_ZIP.search(name)] or names
            if len(names) != 1:
                raise NotSupportedError(
                    f'"{self.name}" is an archive or a workbook. Unpack it, or save it as CSV.'
                )
            try:
                return archive.open(names[0])
            except RuntimeError as error:  # it has a password, or an unknown kind of compression
                raise NotSupportedError(f'Cannot read "{self.name}": {error}. Unpack it.') from None
        if self.compression in ("xz", "bz2"):
            return lzma.open(file) if self.compression == "xz" else bz2.open(file)
        return io.BufferedReader(pa.input_stream(file, self.compression))


@contextmanager
def _translate_errors(name: str) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        cause = getattr(error, "strerror", None) or error
        raise OperationalError(f'Cannot read "{name}": {cause}.') from None


@contextmanager
def _as_text(source: InputFile, file: IO[bytes], encoding: str) -> Iterator[IO[str]]:
    try:
        yield io.TextIOWrapper(file, "utf-8-sig" if encoding == UTF_8 else encoding, newline="")
    except UnicodeError:
        raise _not_text(source.name, encoding) from None


def head_text(source: InputFile, characters: int) -> str:
    """Return the first characters of a file. Raise DataError if they are not UTF-8."""
    with source.open() as file, _as_text(source, file, UTF_8) as text:
        head = text.read(characters)
    if "\0" in head[:2]:  # UTF-16 with no mark at its start passes for UTF-8
        raise _not_text(source.name)
    return head


def _not_text(name: str, encoding: str = UTF_8) -> DataError:
    return DataError(
        f'The file "{name}" is not {encoding} text. Save it as UTF-8, or name its encoding: '
        f"{how_to_give('encoding', 'cp1252', 'utf-16')}."
    )


def is_read_once(pattern: str) -> bool:
    """Whether the path is standard input or a pipe, which cannot be read twice."""
    return pattern == paths.STANDARD_INPUT or is_pipe(pattern)


def find(patterns: Sequence[str], options: FileOptions, temp_files: TempFiles) -> list[InputFile]:
    """Return the files that the patterns name, each with its format and compression."""
    external_files = temp_files.external_files
    found = [each for pattern in patterns for each in paths.expand(external_files, pattern).items()]
    if options.rejects and os.path.isfile(rejects := os.path.expanduser(options.rejects)):
        for path in (entry.path for entry, _ in found if os.path.isfile(entry.path)):
            if os.path.samefile(path, rejects):
                raise OperationalError(f'"{path}" is to be loaded, so it cannot take the rejects.')
    given = [
        InputFile(each.path, external_files.url(each), temp_files, partition=keys)
        for each, keys in found
    ]
    return in_parallel(partial(_readable, options=options), given, found[0][0].path)


def _readable(source: InputFile, options: FileOptions) -> InputFile:
    """Return the input with its format and compression, as a copy if DuckDB needs one."""
    form = options.format or paths.format_by_ending(source.name)
    if is_read_once(source.path):
        source = _saved(source)
    head = source.head(8)
    packed = next((name for start, name in _COMPRESSIONS.items() if head.startswith(start)), None)
    if packed == "zip" and form in (None, "xlsx") and _is_workbook(source):
        return replace(source, format="xlsx")
    source = replace(source, compression=packed)
    head = source.head(4096)
    encoding = next((e for mark, e in _MARKS.items() if head.startswith(mark)), options.encoding)
    form = form or _format_by_content(head, encoding)
    source = replace(source, format=form)
    if source.format in ("parquet", "xlsx"):
        return source.unpacked()
    if source.format.startswith("json") and head.startswith(BOM):  # DuckDB would see no array
        return source.unpacked("utf-8-sig")
    is_csv = source.format in ("csv", "tsv")
    if packed in _READ_BY_DUCKDB and encoding == UTF_8:
        if packed == "zstd" and not is_csv:  # DuckDB takes a cut for the end; CSV has its own pass
            deque(source.chunks(), maxlen=0)
        return source
    chunks = source.chunks(encoding=encoding)
    if is_csv:
        quote = options.quote_mark if packed or not options.rejects else ""
        chunks = line_chunks(source.name, chunks, quote, options.delimiter, options.skip)
    else:
        if source.format == "jsonl" and not head.lstrip().startswith(b"["):
            chunks = line_chunks(source.name, chunks, "", None)
        chunks = _of_short_objects(source.name, chunks)
    return source.copy_of(chunks)


def _of_short_objects(name: str, chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Yield the chunks of a JSON file. Raise if no object or array ends for MAX_LINE_BYTES.

    The length of lines tells nothing, since the whole file may be one line.
    """
    size = lines = line = quotes = 0
    backslash = b""
    for chunk in chunks:
        text = (backslash + chunk).replace(b"\\\\", b"")
        backslash = b"\\" * text.endswith(b"\\")
        quotes += (found := text.count(b'"') - text.count(b'\\"'))
        is_inside_string = quotes % 2 and not found
        if (b"}" in chunk or b"]" in chunk) and not is_inside_string:
            last = max(map(chunk.rfind, b'"' if quotes % 2 else b'"}]'))
            size, line = 0, lines + chunk.count(b"\n", 0, last)
        elif (size := size + len(chunk)) > MAX_LINE_BYTES:
            raise DataError(
                f'"{name}", line {line + 1}: A value is longer than '
                f"{MAX_LINE_BYTES >> 20} MB, or is never closed."
            )
        lines += chunk.count(b"\n")
        yield chunk


def _is_workbook(source: InputFile) -> bool:
    with source.open() as file:
        return "xl/workbook.xml" in zipfile.ZipFile(file).namelist()


def _saved(pipe: InputFile) -> InputFile:
    """Copy a pipe to a temporary file, and return that."""
    is_standard, temp_files = pipe.path == paths.STANDARD_INPUT, pipe.temp_files
    name = "standard input" if is_standard else pipe.name
    try:
        with ExitStack() as stack, temp_files.writer(path := temp_files.new_path()) as copy:
            shutil.copyfileobj(
                sys.stdin.buffer if is_standard else stack.enter_context(pipe.open()), copy
            )
    except OSError as error:
        raise OperationalError(f'Cannot keep a copy of "{name}": {error.strerror}.') from None
    return InputFile(name, path, temp_files)


def _format_by_content(head: bytes, encoding: str) -> str:
    if head.startswith(b"PAR1"):
        return "parquet"
    start = "".join(head.decode(encoding, "ignore").removeprefix("\ufeff").split())
    return "json" if start.startswith(('{"', "[{", "[]")) else "csv"
