"""A virtual warehouse: a named group of workers."""

from typing import NamedTuple

SIZES: dict[str, int] = {
    name: 2**power
    for power, name in enumerate(
        ["xsmall", "small", "medium", "large", "xlarge", *(f"{n}xlarge" for n in range(2, 7))]
    )
}


class Warehouse(NamedTuple):
    """It stops after `auto_suspend` idle seconds, unless that is 0. `threads` are a worker's."""

    id: str
    name: str
    size: str = "xsmall"
    auto_suspend: float = 600
    threads: int = 1

    @property
    def workers(self) -> int:
        return SIZES[self.size]

    @property
    def cache_name(self) -> str:
        """Of its folder within a machine's cache."""
        return f"warehouse-{self.id}"


class JobOptions(NamedTuple):
    """Where and how a connection wants some work done."""

    warehouse: Warehouse
    may_steal: bool


class WorkerUptime(NamedTuple):
    """A worker's time. As far as it knew when it was last `seen`, it `ends` then."""

    id: str
    warehouse_id: str
    warehouse: str
    started: float
    seen: float
    ends: float
