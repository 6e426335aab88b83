"""The lake's definitions, repeated in DuckDB's own catalog with every table empty.

So DuckDB itself answers DESCRIBE and information_schema, and words the errors in users' SQL. No
query may read these empty tables: each reference is either replaced in the text, or `exposed`.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from skipstone.engine.engine import Engine
from skipstone.engine.link import Link
from skipstone.model.definitions import Definition, Index, Schema, Table
from skipstone.model.names import CATALOG
from skipstone.model.snapshot import Snapshot
from skipstone.sql.ddl import create_relation, full_name
from skipstone.sql.quoting import identifier


class Mirror:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._shown = Snapshot()
        self._latest = self._shown.definitions  # set before DuckDB shows them, `_shown` after

    def follow(self, snapshot: Snapshot) -> None:
        """Show this snapshot's definitions, unless a later one's are shown."""
        if snapshot.definitions is self._shown.definitions:
            return
        with self._engine.home() as home:
            if snapshot.version < self._shown.version:
                return
            old, new = self._shown.definitions.by_id, snapshot.definitions.by_id
            gone = [each for id_, each in old.items() if new.get(id_) is not each]
            come = [each for id_, each in new.items() if old.get(id_) is not each]
            self._latest = snapshot.definitions
            with home.transaction():
                for definition in sorted(gone, key=lambda each: isinstance(each, Schema)):
                    _drop(home, definition)
                for definition in sorted(come, key=lambda each: not isinstance(each, Schema)):
                    _create(home, definition)
            self._shown = snapshot

    def names_since(self, snapshot: Snapshot) -> frozenset[str]:
        """Of the tables and views that may be shown, those that the snapshot does not know."""
        latest = self._latest
        if latest is snapshot.definitions:
            return frozenset()
        return latest.relation_names - snapshot.definitions.relation_names

    @contextmanager
    def exposed(self, home: Link, scans: Mapping[str, str]) -> Iterator[None]:
        """For this cursor alone, the tables with these ids are views of their real rows."""
        shown = self._shown.definitions.by_id
        tables = [table for id_ in scans if isinstance(table := shown[id_], Table)]
        with home.transaction():
            for table in tables:
                home.run(f"DROP TABLE {full_name(table)}")
                view = f"CREATE VIEW {full_name(table)} WITH (defer_binding)"
                home.run(f"{view} AS {scans[table.id]}")
            yield
            for table in tables:
                home.run(f"DROP VIEW {full_name(table)}")
                home.run(create_relation(table))


def _drop(link: Link, definition: Definition) -> None:
    if isinstance(definition, Schema):
        link.run(f"DROP SCHEMA {identifier(CATALOG, definition.name)}")
    elif not isinstance(definition, Index):
        kind = "TABLE" if isinstance(definition, Table) else "VIEW"
        link.run(f"DROP {kind} {full_name(definition)}")


def _create(link: Link, definition: Definition) -> None:
    if isinstance(definition, Schema):
        link.run(f"CREATE SCHEMA {identifier(CATALOG, definition.name)}")
    elif not isinstance(definition, Index):
        link.run(create_relation(definition))
