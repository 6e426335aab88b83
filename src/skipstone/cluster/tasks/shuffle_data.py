"""Serializes what travels between processes, above all the rows of a shuffle.

A shuffle stores the output of one step of a distributed query, divided into partitions, for the
next step to read. A shuffle block is an Arrow IPC stream with rows of one such partition. It is
unrelated to a block of a Parquet file. Small shuffle blocks are packed together into one shuffle
object, which is normally an object in Ray's store.
"""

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

_BUFFER_BYTES = 32 << 20  # this much is divided into partitions at a time
_OBJECT_BYTES = 1 << 20  # a shuffle object is complete at this size
_INLINE_BYTES = 64 << 10  # up to this size, data travels in the task's result instead
_ENCRYPTION_LABEL = "parcel"  # authenticated with the data, so both ends must use the same


class SpilledObject(NamedTuple):
    """A shuffle object that was written to a file in the lake, instead of to Ray's store."""

    path: str
    size: int


class ShuffleBlock(NamedTuple):
    """Where to find some rows of one shuffle partition: bytes `start` to `end` of an object.

    Attributes:
        shuffle_object: A Ray object reference, a SpilledObject, a scratch file or the bytes
            themselves. Until `with_references` is applied, a number stands for a reference.
        order: Sorts the shuffle blocks of a partition: the split's position, then the batch's.
    """

    shuffle_object: Any
    start: int
    end: int
    rows: int
    partition: int
    order: tuple[int, int]

    @property
    def size(self) -> int:
        return self.end - self.start


class WireCodec:
    """Pickles what travels between processes, and encrypts it if there is a `secret`.

    An encrypted lake needs that, because Ray writes objects to disk when memory is short.
    """

    def __init__(self, secret: bytes | None) -> None:
        self.secret = secret
        self._key = EncryptionKey("", secret) if secret else None

    def encrypt(self, data: Any) -> Any:
        return self._key.encrypt(_view(data), _ENCRYPTION_LABEL) if self._key else data

    def decrypt(self, data: Any) -> Any:
        if self._key and (data := self._key.decrypt(_view(data), _ENCRYPTION_LABEL)) is None:
            raise CorruptionError("Data has been changed on its way between workers.")
        return data

    def dump(self, value: object) -> tuple[bytes, list[Any]]:
        """Return the encoded value, and the Ray object references that were taken out of it.

        Pass the references to Ray beside the bytes: Ray keeps an object only while it can see a
        reference to it.
        """
        references: dict[Any, int] = {}

        def reduce(reference: Any) -> tuple[Any, ...]:
            return _reference, (references.setdefault(reference, len(references)),)

        pickler = pickle.Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
        pickler.dispatch_table = copyreg.dispatch_table | {ray.ObjectRef: reduce}
        pickler.dump(value)
        return self.encrypt(file.getvalue()), list(references)

    def load(self, data: bytes, references: Sequence[Any] = ()) -> Any:
        """Return the value that `dump` has encoded."""
        return _Unpickler(self.decrypt(data), references).load()


class _Unpickler(pickle.Unpickler):
    """Puts back the object references that `WireCodec.dump` has replaced by numbers."""

    def __init__(self, data: bytes, references: Sequence[Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._references = references

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, _reference.__name__):
            return self._references.__getitem__
        return super().find_class(module, name)


def _reference(number: int) -> None:
    """Stand for an object reference in a pickle. It is replaced on loading, and never called."""


class CloudPickled:
    """A wrapper that unpickles as its value, which may have closures or a script's own classes."""

    def __init__(self, value: object) -> None:
        self._pickled = cloudpickle.dumps(value)

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self._pickled,)


def _view(data: Any) -> Any:
    return memoryview(data).cast("B")


class ShuffleWriter:
    """Turns Arrow batches into shuffle blocks, and packs those into shuffle objects.

    It yields the objects, which the caller puts into Ray's store. Its `shuffle_blocks` refer to
    them by number, in the order yielded, until `with_references` is applied.

    Args:
        spill: Is offered each object first, and returns None to leave it to Ray.
    """

    def __init__(self, codec: WireCodec, spill: Callable[[bytes], SpilledObject | None]) -> None:
        self.shuffle_blocks: list[ShuffleBlock] = []
        self._codec, self._spill = codec, spill
        self._pending: list[tuple[ShuffleBlock, Any]] = []
        self._object_count = 0

    def pack(
        self, batches: Iterable[pa.RecordBatch], split: int, is_partitioned: bool
    ) -> Iterator[Any]:
        """Add the rows of the split at this position, and yield each object that fills up.

        Args:
            is_partitioned: Whether the last column, which is then dropped, is each row's partition.
        """
        for number, rows in enumerate(_tables(batches)):
            for partition, part in _by_partition(rows) if is_partitioned else [(0, rows)]:
                sink = pa.BufferOutputStream()
                with pa.ipc.new_stream(sink, part.schema) as stream:
                    stream.write_table(part)
                data = self._codec.encrypt(sink.getvalue())
                start = self._pending[-1][0].end if self._pending else 0
                shuffle_block = ShuffleBlock(
                    None, start, start + len(data), len(part), partition, (split, number)
                )
                self._pending.append((shuffle_block, data))
                if shuffle_block.end >= _OBJECT_BYTES:
                    yield from self.flush()

    def flush(self) -> Iterator[Any]:
        """Yield the pending shuffle blocks as one object, unless they are inlined or spilled."""
        pending, self._pending = self._pending, []
        if not pending:
            return
        if pending[-1][0].end <= _INLINE_BYTES:
            self.shuffle_blocks += (
                p._replace(shuffle_object=bytes(d), start=0, end=len(d)) for p, d in pending
            )
            return
        data = pending[0][1] if len(pending) == 1 else b"".join(data for _, data in pending)
        spilled = self._spill(data)
        self.shuffle_blocks += (
            shuffle_block._replace(shuffle_object=spilled or self._object_count)
            for shuffle_block, _ in pending
        )
        if not spilled:
            self._object_count += 1
            yield np.frombuffer(data, np.uint8)  # Ray lets readers map an array without a copy


def with_references(
    shuffle_blocks: Iterable[ShuffleBlock], references: Sequence[Any]
) -> list[ShuffleBlock]:
    """Return the shuffle blocks with each object's number replaced by its Ray reference."""
    return [
        each._replace(shuffle_object=references[each.shuffle_object])
        if isinstance(each.shuffle_object, int)
        else each
        for each in shuffle_blocks
    ]


def _tables(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
    """Yield the batches in order, gathered into tables of about _BUFFER_BYTES."""
    buffered, size = [], 0
    for batch in filter(len, batches):
        buffered.append(batch)
        if (size := size + batch.get_total_buffer_size()) >= _BUFFER_BYTES:
            yield pa.Table.from_batches(buffered)
            buffered, size = [], 0
    if buffered:
        yield pa.Table.from_batches(buffered)


def _by_partition(rows: pa.Table) -> Iterator[tuple[int, pa.Table]]:
    """Yield each partition that the last column names, with its rows in their old order."""
    numbers = rows.column(last := rows.num_columns - 1).to_numpy()
    rows, counts = rows.remove_column(last), np.bincount(numbers)
    if counts.max() < len(rows):
        rows = rows.take(np.argsort(numbers, kind="stable"))
    for partition, end in enumerate(np.cumsum(counts).tolist()):
        if count := int(counts[partition]):
            yield partition, rows.slice(end - count, count)


def read_bytes(shuffle_block: ShuffleBlock, backend: StorageBackend) -> Any:
    """Return a shuffle block's bytes from wherever they are, without decrypting them."""
    shuffle_object, start, end = shuffle_block[:3]
    if isinstance(shuffle_object, SpilledObject):
        return backend.read(shuffle_object.path, shuffle_object.size, start, end, bypass_cache=True)
    if isinstance(shuffle_object, ScratchFile):
        return shuffle_object.read(start, end)
    return memoryview(
        shuffle_object if isinstance(shuffle_object, bytes) else ray.get(shuffle_object)
    )[start:end]


class ShuffleReader:
    """An Arrow stream over shuffle blocks, which fetches each only when it is reached.

    DuckDB passes on only the text of a stream's exception, so `failure` has the exception itself.
    """

    def __init__(
        self, shuffle_blocks: Sequence[ShuffleBlock], codec: WireCodec, backend: StorageBackend
    ) -> None:
        self._shuffle_blocks, self._codec, self._backend = shuffle_blocks, codec, backend
        self.failure: BaseException | None = None
        self._first = self._read(shuffle_blocks[0])
        self.schema = self._first.schema

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return pa.RecordBatchReader.from_batches(self.schema, self._batches()).__arrow_c_stream__()

    def _batches(self) -> Iterator[pa.RecordBatch]:
        yield from self._first.to_batches()
        for shuffle_block in self._shuffle_blocks[1:]:
            try:
                rows = self._read(shuffle_block)
            except Exception as error:
                self.failure = error
                raise
            yield from rows.to_batches()

    def _read(self, shuffle_block: ShuffleBlock) -> pa.Table:
        data = self._codec.decrypt(read_bytes(shuffle_block, self._backend))
        return pa.ipc.open_stream(pa.py_buffer(data)).read_all()
