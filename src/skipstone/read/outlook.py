"""A connection's view of the lake: the names that it sees, and its settings for planning."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import replace

from skipstone.engine.engine import Engine
from skipstone.engine.mirror import Mirror
from skipstone.model.definitions import View
from skipstone.model.names import fold
from skipstone.model.namespace import Namespace, Private
from skipstone.model.snapshot import Snapshot
from skipstone.plan.routing import UseIndexes
from skipstone.plan.shape import Shapes
from skipstone.table.lake import Lake

_PRIVATE_RELATIONS = """
    SELECT table_name, false FROM duckdb_tables() WHERE temporary
    UNION ALL SELECT view_name, true FROM duckdb_views() WHERE temporary AND NOT internal
"""


class Outlook:
    def __init__(self, lake: Lake, engine: Engine, is_file: Callable[[str], bool]) -> None:
        self.mirror = Mirror(engine)
        self.use_indexes = UseIndexes.BY_COST
        self.binary_text = True
        self._lake = lake
        self._engine = engine
        self._is_file = is_file
        self._search_path: tuple[str, ...] = ()
        self._private = Private()
        self._shapes: Shapes | None = None
        self._lock = threading.Lock()

    def pin(self) -> tuple[Snapshot, Shapes]:
        """The latest version, and the shapes of the queries that have run in its namespace."""
        snapshot = self._lake.catalog.snapshot()
        self.mirror.follow(snapshot)
        with self._lock:
            shapes = self._shapes
            if shapes is None or shapes.namespace.definitions is not snapshot.definitions:
                namespace = Namespace(snapshot.definitions, self._search_path, self._private)
                shapes = self._shapes = Shapes(namespace, self._is_file)
            return snapshot, shapes

    def namespace(self, snapshot: Snapshot | None = None) -> Namespace:
        if snapshot is None:
            return self.pin()[1].namespace
        return Namespace(snapshot.definitions, self._search_path, self._private)

    def reread_settings(self) -> None:
        with self._engine.home() as home:
            [(schemas, collation)] = home.run(
                "SELECT current_schemas(false), current_setting('default_collation')"
            )
            with self._lock:
                self._search_path = tuple(map(fold, schemas))
                self.binary_text = not collation
                self._shapes = None

    def reread_private(
        self,
        view: View | None = None,
        macro: str | None = None,
        variable: bool = False,
        forget: str = "",
    ) -> None:
        """After a change to temporary objects. DuckDB lists them, but not a view's own text.

        `forget` names a view that a data frame has replaced.
        """
        with self._engine.home() as home:
            found = {fold(name): is_view for name, is_view in home.run(_PRIVATE_RELATIONS)}
            with self._lock:
                old = self._private
                views = {**old.views, **({fold(view.name): view} if view else {})}
                views.pop(fold(forget), None)
                self._private = replace(
                    old,
                    relations=frozenset(found),
                    views={name: each for name, each in views.items() if found.get(name)},
                    macros=old.macros | ({fold(macro)} if macro else set()),
                    has_variables=old.has_variables or variable,
                )
                self._shapes = None
