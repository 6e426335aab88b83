"""The lake's definitions, repeated in DuckDB's own catalog with every table empty.

So DuckDB itself answers DESCRIBE and information_schema, and words the errors in users' SQL. No
query may read these empty tables: each reference is either replaced in the text, or exposed.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from skipstone.engine.engine import Engine
from skipstone.engine.link import Link
from skipstone.model.definitions import Definition, Schema, Table, View
from skipstone.model.names import CATALOG
from skipstone.model.snapshot import Definitions, Snapshot
from skipstone.sql.ddl import create_relation, full_name
from skipstone.sql.quoting import identifier, literal


class Mirror:
    def __init__(self, engine: Engine) -> None:
        self.search_path: tuple[str, ...] = ()
        self._engine = engine
        self._shown = Snapshot()
        self._latest = self._shown.definitions  # set before DuckDB shows them, `_shown` after

    def follow(self, committed: Snapshot) -> None:
        """Show this version's definitions to every cursor, unless a later one's are shown."""
        if committed.definitions is self._shown.definitions:
            return
        with self._engine.home() as home:
            if committed.version < self._shown.version:
                return
            old, self._latest = self._shown.definitions, committed.definitions
            with home.transaction():
                self._change(home, old, self._latest)
            self._shown = Snapshot(committed.version, self._latest)
            if old.schemas != self._latest.schemas:
                self._engine.renew_links()  # a USE may name a schema that was not shown yet

    def shows(self, definitions: Definitions) -> bool:
        return self._latest is definitions

    def names_beyond(self, definitions: Definitions) -> frozenset[str]:
        """Of the tables and views that may be shown, those that the definitions lack."""
        latest = self._latest
        if latest is definitions:
            return frozenset()
        return latest.relation_names - definitions.relation_names

    @contextmanager
    def showing(
        self, link: Link, definitions: Definitions, exposed: Sequence[View] = ()
    ) -> Iterator[None]:
        """This cursor alone sees these definitions, with `exposed` for the tables of their ids.

        So a transaction sees its own. It keeps the other threads from the home meanwhile.
        """
        with self._engine.home():
            shown = self._shown.definitions
            if exposed:
                definitions = Definitions([*definitions.by_id.values(), *exposed])
            if definitions is shown:
                yield
                return
            with link.transaction():
                self._change(link, shown, definitions)
                yield
                self._change(link, definitions, shown)

    def _change(self, link: Link, old: Definitions, new: Definitions) -> None:
        _apply(link, old, new)
        if old.schemas != new.schemas:  # DuckDB takes a dropped schema off the path for good
            path = ",".join(identifier(each) for each in self.search_path if each in new.schemas)
            link.run(f"SET search_path = {literal(path)}")


def _same(one: Definition | None, other: Definition) -> bool:
    return one is other or one == other


def _apply(link: Link, old: Definitions, new: Definitions) -> None:
    def only_in(one: Definitions, other: Definitions) -> list[Definition]:
        found = (each for each in one.by_id.values() if not _same(other.by_id.get(each.id), each))
        return sorted(found, key=lambda each: not isinstance(each, Schema))

    for gone in reversed(only_in(old, new)):
        if isinstance(gone, Schema):
            link.run(f"DROP SCHEMA {identifier(CATALOG, gone.name)}")
        elif isinstance(gone, Table | View):
            link.run(f"DROP {'TABLE' if isinstance(gone, Table) else 'VIEW'} {full_name(gone)}")
    for come in only_in(new, old):
        if isinstance(come, Schema):
            link.run(f"CREATE SCHEMA {identifier(CATALOG, come.name)}")
        elif isinstance(come, Table | View):
            link.run(create_relation(come))
