"""Assigns the splits of a stage to workers, by affinity and with work stealing.

A stage is one step of a distributed query or build, and a split is the smallest share of its input,
such as one file. A task is the splits that a worker gets at one time. A split's affinity, its
file's path or else a number, picks its preferred worker. So a file tends to go to the worker that
has cached it.

This module only computes: its caller sends the tasks, and tells it the time.
"""

from __future__ import annotations

import hashlib
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from skipstone.cluster.tasks.fragments import Split

_FIRST_SHARE, _LATER_SHARE = 1 / 8, 1 / 2  # a task's part of its worker's share of the rows left
_MIN_TASK_SECONDS = 0.1  # a task has an overhead of about 5 ms
_SLOW_FACTOR = 3  # a worker that is this many times slower than another is far behind it
_MIN_DELAY_SECONDS = 0.25  # cached files are not stolen from a queue that takes no longer than this


def preferred_worker(affinity: str | int, workers: int) -> int:
    """Return the number of the worker that a split of this affinity is queued for.

    A path is placed by jump consistent hashing (Lamping and Veach). So when a warehouse grows from
    4 workers to 8, only the half of the files that go to the new workers lose their cache.
    """
    if isinstance(affinity, int):
        return affinity % workers
    key = int.from_bytes(hashlib.blake2b(affinity.encode(), digest_size=8).digest())
    worker, jump = -1, 0
    while jump < workers:
        key = (key * 2862933555777941757 + 1) % (1 << 64)
        worker, jump = jump, int((jump + 1) * (1 << 31) / ((key >> 33) + 1))
    return worker


@dataclass
class _Queue:
    """One worker's waiting splits, and its progress in the stage.

    Attributes:
        numbers: The positions of the waiting splits, which have `rows` rows in all.
        in_flight: The rows of its running task, which began at the time `since`.
        done: The rows of its finished tasks, which took `seconds` in all.
    """

    numbers: deque[int] = field(default_factory=deque)
    rows: int = 0
    in_flight: int = 0
    since: float = 0
    done: int = 0
    seconds: float = 0
    is_down: bool = False


class Schedule:
    """The queues of one stage's splits, one for each worker.

    A split waits in its preferred worker's queue, and is handed out once, unless it is given back.
    A worker's first task is small, and shows its speed. Each later one takes half of the worker's
    share of the remaining rows. Those tasks shrink, so a slow worker has little left at the end.

    Args:
        min_rows: The least size of a task, while enough rows are left.
        may_steal: Whether a worker may take the splits of another that is up. The splits of a
            worker that is down can always be taken.
        prefers_affinity: Whether the files are cached by their preferred workers. Splits are then
            stolen only from a worker that is far behind.
    """

    def __init__(
        self,
        splits: Sequence[Split],
        workers: int,
        min_rows: int,
        may_steal: bool,
        prefers_affinity: bool,
    ) -> None:
        self._rows = [max(1, each.rows) for each in splits]
        self._preferred_workers = [preferred_worker(each.affinity, workers) for each in splits]
        self._min_rows = min_rows
        self._may_steal = may_steal
        self._prefers_affinity = prefers_affinity
        self._queues = [_Queue() for _ in range(workers)]
        self._enqueue(at for at, each in enumerate(splits) if any(each.parts.values()))

    @property
    def has_waiting(self) -> bool:
        return any(each.numbers for each in self._queues)

    def take(self, worker: int, now: float) -> tuple[list[int], set[int]]:
        """Return the positions of an idle worker's next splits, and which of them are stolen."""
        own, rates = self._queues[worker], self._rates(now)
        task_rows = self._task_rows(worker, rates, now)
        taken: list[int] = []
        for source in (own, self._victim(worker, rates) if own.rows < task_rows else None):
            while source and source.numbers:
                number = source.numbers[0 if source is own else -1]
                if taken and own.in_flight + self._rows[number] / 2 > task_rows:
                    break
                taken.append(source.numbers.popleft() if source is own else source.numbers.pop())
                source.rows -= self._rows[number]
                own.in_flight += self._rows[number]
        own.since = now
        return sorted(taken), {
            number for number in taken if self._preferred_workers[number] != worker
        }

    def finish(self, worker: int, now: float) -> None:
        """Record that the worker has finished its task."""
        queue = self._queues[worker]
        queue.done, queue.in_flight = queue.done + queue.in_flight, 0
        queue.seconds += max(now - queue.since, 1e-6)

    def give_back(self, worker: int, numbers: Iterable[int]) -> None:
        """Queue the splits of a failed task again."""
        self._queues[worker].in_flight = 0
        self._enqueue(numbers)

    def set_down(self, worker: int, is_down: bool) -> None:
        self._queues[worker].is_down = is_down

    def _enqueue(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            queue = self._queues[self._preferred_workers[number]]
            queue.numbers.append(number)
            queue.rows += self._rows[number]

    def _task_rows(self, worker: int, rates: Sequence[float], now: float) -> float:
        """Return how many rows the worker's next task should have.

        That is a fraction of the worker's fair share of the remaining rows, given its speed. The
        fraction is smaller for its first task, when that speed is still unknown. A share that is
        too small for two tasks is taken whole.
        """
        own = self._queues[worker]
        left = sum(
            queue.rows + max(0, queue.in_flight - rate * (now - queue.since))
            for queue, rate in zip(self._queues, rates, strict=True)
        )
        fair = left * rates[worker] / sum(rates)
        if own.rows and (self._prefers_affinity or not self._may_steal):
            fair = min(fair * _SLOW_FACTOR, own.rows) if self._may_steal else own.rows
        min_rows = max(self._min_rows, rates[worker] * _MIN_TASK_SECONDS)
        if fair < 2 * min_rows:
            return max(fair, 1)
        return max(fair * (_LATER_SHARE if own.seconds else _FIRST_SHARE), min_rows)

    def _rates(self, now: float) -> list[float]:
        """Return each worker's rows per second. A task that is still running caps that rate."""
        usual = sum(q.done for q in self._queues) / (sum(q.seconds for q in self._queues) or 1)
        rates = []
        for queue in self._queues:
            rate = queue.done / queue.seconds if queue.seconds else usual or 1
            if usual and queue.in_flight and now > queue.since:
                rate = min(
                    rate, (queue.done + queue.in_flight) / (queue.seconds + now - queue.since)
                )
            rates.append(rate * (1e-9 if queue.is_down else 1))  # not 0, since rates are divisors
        return rates

    def _victim(self, thief: int, rates: Sequence[float]) -> _Queue | None:
        """Return the queue that would take longest, among those that `thief` may steal from."""

        def may_steal_from(queue: _Queue, rate: float) -> bool:
            if queue.is_down or queue is self._queues[thief]:
                return queue.is_down
            if not self._may_steal or not (queue.in_flight or self._queues[thief].rows):
                return False
            delay, own = queue.rows / rate, self._queues[thief]
            is_behind = rate * _SLOW_FACTOR < rates[thief] or delay > _SLOW_FACTOR * own.seconds + 1
            return not self._prefers_affinity or (
                own.seconds > 0 and is_behind and delay > _MIN_DELAY_SECONDS
            )

        found = [
            (q, r)
            for q, r in zip(self._queues, rates, strict=True)
            if q.numbers and may_steal_from(q, r)
        ]
        return max(found, key=lambda each: each[0].rows / each[1])[0] if found else None
