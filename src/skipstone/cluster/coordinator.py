"""Sets up a job for each piece of distributed work, and retries the work if Ray fails.

A job is one query or build on a warehouse, which is a group of worker processes. The coordinator is
the connection's own process. The work gets an `Exchange`, through which it runs SQL on the workers
and moves rows between them.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import TypeVar

from ray.exceptions import RayError

from skipstone.catalog.admin import warehouses
from skipstone.cluster.query.optimizer import PlanExporter
from skipstone.cluster.scheduling.exchange import Exchange
from skipstone.cluster.scheduling.heartbeat import ClusterSession
from skipstone.cluster.scheduling.job import Job
from skipstone.cluster.tasks.fragments import Fragment, Split
from skipstone.cluster.tasks.shuffle_data import WireCodec
from skipstone.cluster.tasks.task_inputs import external_paths
from skipstone.cluster.tasks.tasks import ShuffleDataLostError, WorkerConfig
from skipstone.cluster.tasks.write_tasks import FileWorkSink
from skipstone.cluster.workers.worker_pool import WorkerPool
from skipstone.common.identifiers import fold_case
from skipstone.engine.engine import Engine
from skipstone.errors import CorruptionError, Error, OperationalError
from skipstone.model.schema.warehouse import JobOptions, Warehouse
from skipstone.plan.pruning.zone_pruning import RowGroupSelection
from skipstone.sql.quoting import literal
from skipstone.store.config import cache_folder
from skipstone.store.crypto.encryption import KEY_BYTES
from skipstone.table.executor import FileWork
from skipstone.table.lake import Lake

T = TypeVar("T")

_ATTEMPTS = 3
# Settings that are about the process, and not about what a query means.
_NOT_FOR_WORKERS = re.compile(
    "memory|thread|director|path|schema|progress|profil|log|explain|optimizer|allocator|http|secret"
)


class Coordinator:
    """One connection's means of running jobs on a warehouse.

    A worker has no catalog, so each job brings all that the worker needs: the lake's location, the
    connection's DuckDB settings, and the encryption keys.
    """

    def __init__(self, lake: Lake, engine: Engine) -> None:
        self.lake, self.engine = lake, engine
        self._cache = cache_folder(lake.storage.options.cache_dir)
        self.cluster_session = ClusterSession(
            None if lake.read_only else lake.catalog.database, self._cache
        )
        self._exporter: tuple[Mapping[str, str], PlanExporter] | None = None
        self._codec = WireCodec(os.urandom(KEY_BYTES) if lake.catalog.database.keyring else None)

    @property
    def exporter(self) -> PlanExporter:
        """The plan exporter for the connection's settings. It is replaced when those change."""
        settings = self.engine.settings
        if self._exporter is None or self._exporter[0] is not settings:
            self._exporter = (
                settings,
                PlanExporter(self.lake, self.engine, self._setting_statements()),
            )
        return self._exporter[1]

    def run(
        self, job_options: JobOptions, work: Callable[[Exchange], T], can_repeat: bool = True
    ) -> T:
        """Call `work` with the exchange of a new job, and return its result.

        The work starts over if Ray fails, or if rows that the workers had stored are lost. It also
        starts over if a worker reports corruption and the encryption keys have changed, since the
        file may just have a key that the worker was not given. There are at most `_ATTEMPTS`
        attempts.

        Args:
            can_repeat: False if `work` consumes an input that can be read only once. It then gets
                only one attempt.
        """
        for attempt in range(_ATTEMPTS, 0, -1):
            secrets = self._secrets()
            try:
                with self._exchange(job_options, secrets) as exchange:
                    return work(exchange)
            except (ShuffleDataLostError, RayError, CorruptionError) as error:
                is_damage = isinstance(error, CorruptionError) and secrets == self._secrets()
                if is_damage:
                    raise
                if attempt == 1 or not can_repeat:
                    raise OperationalError(f"The warehouse has failed. {error}") from None
        raise AssertionError

    def map_files(
        self, job_options: JobOptions, work: FileWork[T], files: Sequence[RowGroupSelection]
    ) -> list[T]:
        """Run `work` on the workers for each file, and return the results in order."""

        def run(exchange: Exchange) -> list[T]:
            exchange.job.check_reachable(external_paths(files))
            splits = [Split(each.files()[0].path, each.rows(), {"": [each]}) for each in files]
            return exchange.job.run(
                Fragment("", (), splits=splits), FileWorkSink(work), True
            ).results

        return self.run(job_options, run)

    @contextmanager
    def _exchange(
        self, job_options: JobOptions, secrets: Mapping[str, bytes] | None
    ) -> Iterator[Exchange]:
        """Begin a job and give its exchange. Afterwards, end the job and remove its spill."""
        warehouse, may_steal = job_options
        pool, storage, exporter = self.cluster_session.pool, self.lake.storage, self.exporter
        is_local = pool.cluster.is_local
        if secrets is not None and not is_local:
            pool.check_tls()
        settings = replace(
            storage.options, location=storage.backend.name, catalog="", threads=warehouse.threads,
            key=None if secrets is None else "", storage_options=storage.external_files.settings,
            cache_dir=str(self._cache) if is_local or storage.options.cache_dir else None,
        )  # fmt: skip
        lake_id = self.lake.catalog.database.lake_id
        workers_per_machine = warehouse.workers * is_local  # 0 means unknown
        config = WorkerConfig(
            lake_id, settings, tuple(exporter.statements), secrets, workers_per_machine
        )
        job = Job(pool, warehouse, config, self._codec, may_steal)
        with ExitStack() as stack:
            stack.callback(self._apply_later_changes, pool, warehouse)
            stack.enter_context(self.cluster_session.running(job))
            exchange = Exchange(job, self.lake, self.engine, stack.enter_context(exporter.cursor()))
            try:
                yield exchange
            finally:
                exchange.spill.clear(after_worker_failure=job.retried_tasks > 0)

    def _apply_later_changes(self, pool: WorkerPool, warehouse: Warehouse) -> None:
        """Repeat an ALTER or DROP WAREHOUSE that came after a job had read this definition.

        The job may have started workers that the statement had just retired, and they would go on
        running. A failure here must not hide the job's own outcome.
        """
        with suppress(Error, RayError):
            with self.lake.catalog.database.connect() as connection:
                current = warehouses.read(connection).get(fold_case(warehouse.name))
            if current is None or current.id != warehouse.id:
                pool.stop(warehouse, 0, is_dropped=True)
            elif current != warehouse:
                pool.stop(current, current.workers, is_dropped=False)

    def _secrets(self) -> Mapping[str, bytes] | None:
        """Return the tables' encryption keys by id, or None if the lake is not encrypted."""
        keyring = self.lake.catalog.database.keyring
        return keyring.table_secrets() if keyring else None

    def _setting_statements(self) -> Sequence[str]:
        """Return SET statements that give another DuckDB the connection's settings.

        They have the present values, since the user's own SET may mean something else on a worker.
        """
        names = [
            name
            for name in ("timezone", *self.engine.settings)
            if not _NOT_FOR_WORKERS.search(name)
        ]
        with self.engine.cursor() as cursor:
            values = (f"CAST(current_setting({literal(name)}) AS VARCHAR)" for name in names)
            found = zip(names, cursor.run(f"SELECT {', '.join(values)}")[0], strict=True)
        return [f"SET {name} = {literal(value)}" for name, value in found if value]
