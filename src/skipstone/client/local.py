"""The backend for a lake that is open in this process.

Modules that no query needs are imported on first use, to keep start-up short.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from skipstone.common.identifiers import Name, fold_case
from skipstone.errors import ProgrammingError
from skipstone.interop.load.options import FileOptions
from skipstone.read.visibility import require_admin
from skipstone.sql.lexer.parameters import Params
from skipstone.statements import dispatch
from skipstone.statements.context.session import Session
from skipstone.statements.context.transaction_scope import TransactionScope
from skipstone.statements.results import StatementResult


class LocalBackend(Session):
    """A `Session` with the methods of `Backend`. It adds no state of its own.

    A local `Connection` calls it directly, and a server calls it on behalf of a remote one.
    """

    def new_scope(self, outer: Callable[[], TransactionScope] | None) -> TransactionScope:
        return TransactionScope(self, outer)

    def open_scopes(self) -> Collection[TransactionScope]:
        return list(self.active_scopes)

    def check_open(self) -> None:
        _ = self.connection_state

    def version(self, scope: TransactionScope) -> int:
        catalog = self.connection_state.lake.catalog
        return catalog.snapshot().version if scope.version is None else scope.version

    def sql(self, scope: TransactionScope, text: str, params: Params) -> StatementResult:
        return dispatch.run_script(scope, text, params)

    def sql_many(self, scope: TransactionScope, text: str, runs: Sequence[Params]) -> int:
        from skipstone.statements.execute_many import run_many

        return run_many(scope, text, runs)

    def write(
        self, scope: TransactionScope, table: Name, data: object, mode: str, add_columns: bool
    ) -> StatementResult:
        from skipstone.statements.dml.write_data import check_mode, write_data

        check_mode(mode)
        return scope.run(lambda context: write_data(context, table, data, mode, add_columns))

    def load(
        self, scope: TransactionScope, table: Name, paths: list[str], options: FileOptions
    ) -> StatementResult:
        from skipstone.statements.dml.copy_from import load_files

        return scope.run(lambda context: load_files(context, table, paths, options))

    def register(self, name: str, data: object) -> None:
        from skipstone.interop.frames.dataframes import readable

        connection_state = self.connection_state
        connection_state.engine.register(name, readable(data, repeatedly=True))
        connection_state.planner_state.reread_temp_objects(forget=name)

    def create_function(self, name: str, *arguments: Any, **options: Any) -> None:
        state = self.connection_state
        macros = state.lake.catalog.snapshot().definitions.macros
        # The built-in functions are listed first, since DuckDB would count this one among them.
        if fold_case(name) in {
            *state.engine.functions().names,
            *(fold_case(e.name) for e in macros),
        }:
            raise ProgrammingError(f'A function or a macro named "{name}" already exists.')
        try:
            state.engine.create_function(name, *arguments, **options)
        except TypeError as error:
            raise ProgrammingError(f"These arguments define no function. {error}") from None
        state.planner_state.reread_temp_objects()

    def remove_function(self, name: str) -> None:
        self.connection_state.engine.remove_function(name)
        self.connection_state.planner_state.reread_temp_objects()

    def compact(
        self,
        scope: TransactionScope,
        database: str | None,
        table: Name | None,
        partition: Mapping[str, object],
        strategy: str,
    ) -> int:
        from skipstone.statements.admin.compaction import compact

        return scope.run(
            lambda context: compact(context, database, table, partition, strategy)
        ).rowcount

    def check(self, repair: bool) -> list[str]:
        from skipstone.maintain.integrity.check import find_problems
        from skipstone.maintain.integrity.repair import Repairer

        connection_state = self.connection_state
        connection_state.refresh_privileges()
        require_admin(connection_state.planner_state.privileges)
        if connection_state.lake.catalog.snapshot().definitions.mentions_s3:
            connection_state.mount_s3()
        lake, engine = connection_state.lake, connection_state.engine
        if repair:
            lake.check_writable()
        problems = list(find_problems(lake, engine))
        if repair and problems:
            Repairer(lake, engine, connection_state.planner_state).repair(problems)
            problems = list(find_problems(lake, engine))
        return [each.text for each in problems]

    def interrupt(self) -> None:
        self.connection_state.engine.interrupt_reading()

    def progress(self) -> float | None:
        return self.connection_state.engine.progress()
