"""A lake that is open in this process. What no query needs is imported when it is called."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence

from skipstone.engine.native import Params
from skipstone.interop.options import FileOptions
from skipstone.model.names import Name
from skipstone.read.veil import require_admin
from skipstone.statements import dispatch
from skipstone.statements.seat import Seat
from skipstone.statements.session import Outcome
from skipstone.statements.transactions import Context


class Local(Seat):
    def new_scope(self, outer: Callable[[], Context] | None) -> Context:
        return Context(self.open_contexts, outer)

    def open_scopes(self) -> Collection[Context]:
        return list(self.open_contexts)

    def check_open(self) -> None:
        _ = self.workspace

    def version(self, scope: Context) -> int:
        catalog = self.workspace.lake.catalog
        return catalog.snapshot().version if scope.version is None else scope.version

    def sql(self, scope: Context, text: str, params: Params) -> Outcome:
        return dispatch.run_script(self, scope, text, params)

    def sql_many(self, scope: Context, text: str, runs: Sequence[Params]) -> int:
        from skipstone.statements.batches import run_many

        return run_many(self, scope, text, runs)

    def write(
        self, scope: Context, table: Name, data: object, mode: str, add_columns: bool
    ) -> Outcome:
        from skipstone.statements.loading import check_mode, write_data

        check_mode(mode)
        return scope.run(self.workspace, lambda s: write_data(s, table, data, mode, add_columns))

    def load(self, scope: Context, table: Name, paths: list[str], options: FileOptions) -> Outcome:
        from skipstone.statements.file_loads import load_files

        return scope.run(self.workspace, lambda s: load_files(s, table, paths, options))

    def register(self, name: str, data: object) -> None:
        from skipstone.interop.frames import readable

        workspace = self.workspace
        workspace.engine.register(name, readable(data, repeatedly=True))
        workspace.outlook.reread_private(forget=name)

    def compact(
        self,
        scope: Context,
        database: str | None,
        table: Name | None,
        partition: Mapping[str, object],
        strategy: str,
    ) -> int:
        from skipstone.statements.storage import compact

        return scope.run(
            self.workspace, lambda s: compact(s, database, table, partition, strategy)
        ).rowcount

    def check(self) -> list[str]:
        from skipstone.maintain.check import problems

        workspace = self.workspace
        workspace.follow_grants()
        require_admin(workspace.outlook.rights)
        if workspace.lake.catalog.snapshot().definitions.names_s3:
            workspace.reach_s3()
        return list(problems(workspace.lake, workspace.engine))

    def interrupt(self) -> None:
        self.workspace.engine.interrupt_reading()

    def progress(self) -> float | None:
        return self.workspace.engine.progress()
