"""Lets PyIceberg read and write through Skipstone's own stores.

PyIceberg's own file access would need a second client for S3, with separate settings. This module
also has a reader for manifests that does not round their doubles.
"""

from __future__ import annotations

import io
import struct
from collections.abc import Callable, Mapping
from typing import Any

from pyiceberg.avro.file import AvroFile
from pyiceberg.io import FileIO, InputFile, OutputFile


class IcebergFileIO(FileIO):  # type: ignore[misc]
    """A FileIO that reads whole files through a function, and writes only to memory.

    The files that PyIceberg has created are in `written`, by location.
    """

    def __init__(self, read: Callable[[str], bytes]) -> None:
        super().__init__()
        self.written: dict[str, bytes] = {}
        self._read = read

    def new_input(self, location: str) -> _File:
        return _File(location, self)

    def new_output(self, location: str) -> _File:
        return _File(location, self)

    def delete(self, location: object) -> None:
        raise NotImplementedError

    def bytes_of(self, location: str) -> bytes:
        return self.written[location] if location in self.written else self._read(location)


class CatalogFiles(IcebergFileIO):
    """The FileIO for a catalog, which builds it from a class name and from settings."""

    def __init__(self, properties: Mapping[str, Any]) -> None:
        super().__init__(properties["skipstone.read"])

    @classmethod
    def settings(cls, read: Callable[[str], bytes]) -> dict[str, Any]:
        return {"py-io-impl": f"{cls.__module__}.{cls.__name__}", "skipstone.read": read}


class ExactAvroFile(AvroFile):  # type: ignore[misc]
    """An Avro reader that keeps doubles whole, which the compiled decoder rounds to floats."""

    def _read_block(self) -> int:
        records: int = super()._read_block()
        self.block.block_decoder = _ExactDecoder(self.block.block_decoder)
        return records


class _ExactDecoder:
    def __init__(self, decoder: Any) -> None:
        self._decoder = decoder

    def __getattr__(self, name: str) -> Any:
        setattr(self, name, method := getattr(self._decoder, name))  # to be found at once next time
        return method

    def read_double(self) -> float:
        return float(struct.unpack("<d", self._decoder.read(8))[0])


class _File(InputFile, OutputFile):  # type: ignore[misc]
    def __init__(self, location: str, files: IcebergFileIO) -> None:
        super().__init__(location)
        self._files = files

    def __len__(self) -> int:
        return len(self._files.bytes_of(self.location))

    def exists(self) -> bool:
        return self.location in self._files.written

    def open(self, seekable: bool = True) -> io.BytesIO:
        return io.BytesIO(self._files.bytes_of(self.location))

    def to_input_file(self) -> _File:
        return self

    def create(self, overwrite: bool = False) -> io.BytesIO:
        return _Output(self.location, self._files.written)


class _Output(io.BytesIO):
    def __init__(self, location: str, written: dict[str, bytes]) -> None:
        self._location, self._written = location, written

    def close(self) -> None:
        if not self.closed:
            self._written[self._location] = self.getvalue()
        super().close()
