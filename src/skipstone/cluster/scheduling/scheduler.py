"""Which worker does which units of a step, and when.

A unit waits in the queue of its home, and is handed out once. Shares shrink as the step goes on,
so that at its end little is left in the hands of a slow worker.
"""

from __future__ import annotations

import hashlib
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from skipstone.cluster.tasks.fragments import Split

_FIRST_SHARE, _LATER_SHARE = 1 / 8, 1 / 2
_MIN_TASK_SECONDS = 0.1  # one costs about 5 ms
_SLOW = 3
_MIN_DELAY_SECONDS = 0.25


def home_of(home: str | int, workers: int) -> int:
    """Jump consistent hashing (Lamping and Veach): a new worker takes its share, and no more."""
    if isinstance(home, int):
        return home % workers
    key = int.from_bytes(hashlib.blake2b(home.encode(), digest_size=8).digest())
    worker, jump = -1, 0
    while jump < workers:
        key = (key * 2862933555777941757 + 1) % (1 << 64)
        worker, jump = jump, int((jump + 1) * (1 << 31) / ((key >> 33) + 1))
    return worker


@dataclass
class _Queue:
    """`rows` are waiting. It has had `held` rows in hand `since` a time."""

    numbers: deque[int] = field(default_factory=deque)
    rows: int = 0
    held: int = 0
    since: float = 0
    done: int = 0
    seconds: float = 0
    is_down: bool = False


class Schedule:
    """A share has at least `least` rows. With `spares_cache`, only a laggard is stolen from."""

    def __init__(
        self, units: Sequence[Split], workers: int, least: int, may_steal: bool, spares_cache: bool
    ) -> None:
        self._rows = [max(1, each.rows) for each in units]
        self._homes = [home_of(each.home, workers) for each in units]
        self._least, self._may_steal, self._spares_cache = least, may_steal, spares_cache
        self._queues = [_Queue() for _ in range(workers)]
        self._put_back(at for at, each in enumerate(units) if any(each.parts.values()))

    @property
    def has_waiting(self) -> bool:
        return any(each.numbers for each in self._queues)

    def take(self, worker: int, now: float) -> tuple[list[int], set[int]]:
        """The next units for an idle worker, and those of them that are stolen."""
        own, rates = self._queues[worker], self._rates(now)
        share = self._share(worker, rates, now)
        taken: list[int] = []
        for source in (own, self._victim(worker, rates) if own.rows < share else None):
            while source and source.numbers:
                number = source.numbers[0 if source is own else -1]
                if taken and own.held + self._rows[number] / 2 > share:
                    break
                taken.append(source.numbers.popleft() if source is own else source.numbers.pop())
                source.rows -= self._rows[number]
                own.held += self._rows[number]
        own.since = now
        return sorted(taken), {number for number in taken if self._homes[number] != worker}

    def finish(self, worker: int, now: float) -> None:
        queue = self._queues[worker]
        queue.done, queue.held = queue.done + queue.held, 0
        queue.seconds += max(now - queue.since, 1e-6)

    def give_back(self, worker: int, numbers: Iterable[int]) -> None:
        self._queues[worker].held = 0
        self._put_back(numbers)

    def set_down(self, worker: int, is_down: bool) -> None:
        self._queues[worker].is_down = is_down

    def _put_back(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            queue = self._queues[self._homes[number]]
            queue.numbers.append(number)
            queue.rows += self._rows[number]

    def _share(self, worker: int, rates: Sequence[float], now: float) -> float:
        own = self._queues[worker]
        left = sum(
            queue.rows + max(0, queue.held - rate * (now - queue.since))
            for queue, rate in zip(self._queues, rates, strict=True)
        )
        fair = left * rates[worker] / sum(rates)
        if own.rows and (self._spares_cache or not self._may_steal):
            fair = min(fair * _SLOW, own.rows) if self._may_steal else own.rows
        least = max(self._least, rates[worker] * _MIN_TASK_SECONDS)
        if fair < 2 * least:
            return max(fair, 1)
        return max(fair * (_LATER_SHARE if own.seconds else _FIRST_SHARE), least)

    def _rates(self, now: float) -> list[float]:
        """Rows a second. A task that has not come back shows how slow its worker is at least."""
        usual = sum(q.done for q in self._queues) / (sum(q.seconds for q in self._queues) or 1)
        rates = []
        for queue in self._queues:
            rate = queue.done / queue.seconds if queue.seconds else usual or 1
            if usual and queue.held and now > queue.since:
                rate = min(rate, (queue.done + queue.held) / (queue.seconds + now - queue.since))
            rates.append(rate * (1e-9 if queue.is_down else 1))
        return rates

    def _victim(self, thief: int, rates: Sequence[float]) -> _Queue | None:
        def may_rob(queue: _Queue, rate: float) -> bool:
            if queue.is_down or queue is self._queues[thief]:
                return queue.is_down
            if not self._may_steal or not (queue.held or self._queues[thief].rows):
                return False
            delay, own = queue.rows / rate, self._queues[thief]
            is_behind = rate * _SLOW < rates[thief] or delay > _SLOW * own.seconds + 1
            return not self._spares_cache or (
                own.seconds > 0 and is_behind and delay > _MIN_DELAY_SECONDS
            )

        found = [
            (q, r) for q, r in zip(self._queues, rates, strict=True) if q.numbers and may_rob(q, r)
        ]
        return max(found, key=lambda each: each[0].rows / each[1])[0] if found else None
