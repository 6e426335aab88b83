"""Rows on their way between processes: pieces of Arrow, packed into objects of Ray's store."""

from __future__ import annotations

import copyreg
import io
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import ray
from ray import cloudpickle

from skipstone.errors import CorruptionError
from skipstone.store.backend.base import StorageBackend
from skipstone.store.crypto.encryption import EncryptionKey
from skipstone.store.spill.scratch_files import ScratchFile

_SORTED_BYTES = 32 << 20
_PARCEL_BYTES = 1 << 20
_INLINE_BYTES = 64 << 10


class Spilled(NamedTuple):
    """A parcel that lies in the lake."""

    path: str
    size: int


class ShuffleBlock(NamedTuple):
    """Some bytes of a `parcel`, which is a reference of Ray's, Spilled, a scratch file or bytes.

    Its rows have one `bucket`. Among those of a bucket, `order` gives their place.
    """

    parcel: Any
    start: int
    end: int
    rows: int
    bucket: int
    order: tuple[int, int]

    @property
    def size(self) -> int:
        return self.end - self.start


class WireCodec:
    """Ray writes objects to disk when memory is short, so an encrypted lake's get a `secret`."""

    def __init__(self, secret: bytes | None) -> None:
        self.secret = secret
        self._key = EncryptionKey("", secret) if secret else None

    def close(self, data: Any) -> Any:
        return self._key.seal(_view(data), "parcel") if self._key else data

    def open(self, data: Any) -> Any:
        if self._key and (data := self._key.unseal(_view(data), "parcel")) is None:
            raise CorruptionError("Data has been changed on its way between workers.")
        return data

    def dump(self, value: object) -> tuple[bytes, list[Any]]:
        """With the references in it, of which Ray must know in order to keep their objects."""
        references: dict[Any, int] = {}

        def reduce(reference: Any) -> tuple[Any, ...]:
            return _reference, (references.setdefault(reference, len(references)),)

        pickler = pickle.Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
        pickler.dispatch_table = copyreg.dispatch_table | {ray.ObjectRef: reduce}
        pickler.dump(value)
        return self.close(file.getvalue()), list(references)

    def load(self, data: bytes, references: Sequence[Any] = ()) -> Any:
        return _Unpickler(self.open(data), references).load()


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, references: Sequence[Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._references = references

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, _reference.__name__):
            return self._references.__getitem__
        return super().find_class(module, name)


def _reference(number: int) -> None:
    """Only its name is used, in a pickle."""


class CloudPickled:
    """Unpickles as the value, which may hold closures and a script's own classes."""

    def __init__(self, value: object) -> None:
        self._pickled = cloudpickle.dumps(value)

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self._pickled,)


def _view(data: Any) -> Any:
    return memoryview(data).cast("B")


class ShuffleWriter:
    """Until they are `addressed`, its pieces have the numbers of the parcels that it has yielded.

    `overflow` may take a parcel, for which Ray has no room.
    """

    def __init__(self, seal: WireCodec, overflow: Callable[[bytes], Spilled | None]) -> None:
        self.pieces: list[ShuffleBlock] = []
        self._seal, self._overflow = seal, overflow
        self._waiting: list[tuple[ShuffleBlock, Any]] = []
        self._parcels = 0

    def pack(
        self, batches: Iterable[pa.RecordBatch], unit: int, has_buckets: bool
    ) -> Iterator[Any]:
        """The last column may have the rows' buckets."""
        for number, rows in enumerate(_tables(batches)):
            for bucket, part in _by_bucket(rows) if has_buckets else [(0, rows)]:
                sink = pa.BufferOutputStream()
                with pa.ipc.new_stream(sink, part.schema) as stream:
                    stream.write_table(part)
                data = self._seal.close(sink.getvalue())
                start = self._waiting[-1][0].end if self._waiting else 0
                piece = ShuffleBlock(
                    None, start, start + len(data), len(part), bucket, (unit, number)
                )
                self._waiting.append((piece, data))
                if piece.end >= _PARCEL_BYTES:
                    yield from self.flush()

    def flush(self) -> Iterator[Any]:
        waiting, self._waiting = self._waiting, []
        if not waiting:
            return
        if waiting[-1][0].end <= _INLINE_BYTES:
            self.pieces += (p._replace(parcel=bytes(d), start=0, end=len(d)) for p, d in waiting)
            return
        data = waiting[0][1] if len(waiting) == 1 else b"".join(data for _, data in waiting)
        spilled = self._overflow(data)
        self.pieces += (piece._replace(parcel=spilled or self._parcels) for piece, _ in waiting)
        if not spilled:
            self._parcels += 1
            yield np.frombuffer(data, np.uint8)  # which its readers need not copy


def addressed(pieces: Iterable[ShuffleBlock], references: Sequence[Any]) -> list[ShuffleBlock]:
    return [
        each._replace(parcel=references[each.parcel]) if isinstance(each.parcel, int) else each
        for each in pieces
    ]


def _tables(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
    held, size = [], 0
    for batch in filter(len, batches):
        held.append(batch)
        if (size := size + batch.get_total_buffer_size()) >= _SORTED_BYTES:
            yield pa.Table.from_batches(held)
            held, size = [], 0
    if held:
        yield pa.Table.from_batches(held)


def _by_bucket(rows: pa.Table) -> Iterator[tuple[int, pa.Table]]:
    buckets = rows.column(last := rows.num_columns - 1).to_numpy()
    rows, counts = rows.remove_column(last), np.bincount(buckets)
    if counts.max() < len(rows):
        rows = rows.take(np.argsort(buckets, kind="stable"))
    for bucket, end in enumerate(np.cumsum(counts).tolist()):
        if count := int(counts[bucket]):
            yield bucket, rows.slice(end - count, count)


def bytes_of(piece: ShuffleBlock, place: StorageBackend) -> Any:
    """As they were sealed."""
    parcel, start, end = piece[:3]
    if isinstance(parcel, Spilled):
        return place.read(parcel.path, parcel.size, start, end, afresh=True)
    if isinstance(parcel, ScratchFile):
        return parcel.read(start, end)
    return memoryview(parcel if isinstance(parcel, bytes) else ray.get(parcel))[start:end]


class ShuffleReader:
    """Pieces as an Arrow stream, which fetches each when its turn comes.

    DuckDB keeps only the text of an error, so the error itself is kept as its `failure`.
    """

    def __init__(
        self, pieces: Sequence[ShuffleBlock], seal: WireCodec, place: StorageBackend
    ) -> None:
        self._pieces, self._seal, self._place = pieces, seal, place
        self.failure: BaseException | None = None
        self._first = self._read(pieces[0])
        self.schema = self._first.schema

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return pa.RecordBatchReader.from_batches(self.schema, self._batches()).__arrow_c_stream__()

    def _batches(self) -> Iterator[pa.RecordBatch]:
        yield from self._first.to_batches()
        for piece in self._pieces[1:]:
            try:
                rows = self._read(piece)
            except Exception as error:
                self.failure = error
                raise
            yield from rows.to_batches()

    def _read(self, piece: ShuffleBlock) -> pa.Table:
        data = self._seal.open(bytes_of(piece, self._place))
        return pa.ipc.open_stream(pa.py_buffer(data)).read_all()
