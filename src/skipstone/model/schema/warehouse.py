"""Virtual warehouses: named pools of workers, on which large statements can run.

A worker is a process that runs a part of a statement. This module has only records: a warehouse's
definition, a connection's choice of one, and a worker's running time.
"""

from typing import NamedTuple

SIZES: dict[str, int] = {
    name: 2**power
    for power, name in enumerate(
        ["xsmall", "small", "medium", "large", "xlarge", *(f"{n}xlarge" for n in range(2, 7))]
    )
}


class Warehouse(NamedTuple):
    """The definition of a virtual warehouse.

    Attributes:
        size: A name in `SIZES`. An "xsmall" has one worker, and each further size twice as many.
        auto_suspend: The idle seconds after which the workers stop. 0 means never.
        threads: The number of threads of each worker.
    """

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
        """The name of the warehouse's folder within a machine's disk cache."""
        return f"warehouse-{self.id}"


class JobOptions(NamedTuple):
    """The warehouse on which a connection wants its work done, and how.

    `may_steal` lets a worker take over files that are assigned to another worker.
    """

    warehouse: Warehouse
    may_steal: bool


class WorkerUptime(NamedTuple):
    """The time for which one worker has run, for SHOW USAGE. Times are seconds since 1970.

    Attributes:
        warehouse: The name of the warehouse.
        seen: When the worker last reported.
        ends: When the worker was going to stop, as far as it knew at that report.
    """

    id: str
    warehouse_id: str
    warehouse: str
    started: float
    seen: float
    ends: float
