"""Repeats the lake's definitions in DuckDB's own catalog, with every table empty.

With this *shadow catalog*, DuckDB can answer DESCRIBE and information_schema itself, and word the
errors in users' SQL. No query may read these empty tables. Each reference to one is either replaced
in the query's text, or the table is *exposed*: swapped for a view of its real rows while the
statement runs.
"""

from collections.abc import Callable, Iterator, Sequence, Set
from contextlib import contextmanager

from skipstone.common.identifiers import fold_case
from skipstone.engine import shadow_ddl
from skipstone.engine.cursor import EngineCursor
from skipstone.engine.engine import Engine
from skipstone.engine.error_translation import translated
from skipstone.model.schema.definitions import Definition, Schema, View
from skipstone.model.schema.schema_objects import SchemaObject
from skipstone.model.state.snapshot import Definitions, Snapshot
from skipstone.sql.quoting import identifier, literal


class ShadowCatalog:
    """Keeps one engine's DuckDB catalog in step with the lake's definitions.

    Between statements, it shows the definitions of one committed version. `showing` lays other
    definitions over those for a single cursor.

    Args:
        enable_sequences: Defines the functions that a default calls to draw from a sequence.

    Attributes:
        search_path: The connection's schemas, to be set again when a schema comes or goes.
    """

    def __init__(self, engine: Engine, enable_sequences: Callable[[], None]) -> None:
        self._enable_sequences = enable_sequences
        self.search_path: tuple[str, ...] = ()
        self._engine = engine
        self._shown: Snapshot | None = Snapshot()  # None after a change that was cut short

    def sync_to(self, committed: Snapshot) -> None:
        """Show this version's definitions to every cursor, unless a later version is shown."""
        if self.shows(committed.definitions):
            return
        with self._engine.session_cursor() as cursor:
            shown = self._shown
            if shown and shown.lineage is committed.lineage and committed.version < shown.version:
                return
            old, new = (shown or Snapshot()).definitions, committed.definitions
            if new.has_sequences:
                self._enable_sequences()
            self._shown = None
            with cursor.transaction():
                if shown is None:
                    shadow_ddl.clear(cursor)
                self._change(cursor, _only_in(old, new), _only_in(new, old), new)
            if shown is None or old.schemas != new.schemas:
                self._engine.renew_cursors()  # a USE may name a schema that was not shown yet
            self._shown = Snapshot(committed.version, new, lineage=committed.lineage)

    def shows(self, definitions: Definitions) -> bool:
        """Whether this very object is what all cursors see. Equal definitions do not count."""
        shown = self._shown
        return shown is not None and shown.definitions is definitions

    def objects_not_in(self, definitions: Definitions) -> set[str]:
        """Return the names of the sequences, types and macros that only the shadow catalog has."""
        shown = (self._shown or Snapshot()).definitions.objects
        if not shown or shown is definitions.objects:
            return set()
        return {name for _, _, name in shown.keys() - definitions.objects.keys()}

    @contextmanager
    def showing(
        self,
        cursor: EngineCursor,
        base: Snapshot,
        definitions: Definitions,
        names: Set[str] | None,
        exposed: Sequence[View],
    ) -> Iterator[None]:
        """Show other definitions to this cursor alone, in a DuckDB transaction.

        This is how a transaction of the lake sees its own DDL. Other threads cannot use the session
        cursor meanwhile.

        Args:
            base: The committed version from which `definitions` derive.
            names: If given, tables and views with other case-folded names may be left as they are.
            exposed: Views that take the place of the tables with the same ids.
        """
        with self._engine.session_cursor():
            self.sync_to(base)
            shown = (self._shown or base).definitions
            if exposed:
                definitions = Definitions([*definitions.by_id.values(), *exposed])
            if definitions is shown:
                yield
                return
            dropped, created = _only_in(shown, definitions), _only_in(definitions, shown)
            if names is not None and not any(isinstance(each, Schema) for each in dropped):
                dropped, created = _named(dropped, names), _named(created, names)
            with cursor.transaction():
                self._change(cursor, dropped, created, definitions)
                yield
                self._change(cursor, created, dropped, shown)

    def _change(
        self,
        cursor: EngineCursor,
        dropped: Sequence[Definition],
        created: Sequence[Definition],
        new: Definitions,
    ) -> None:
        """Drop and create definitions, to arrive at `new`, and restore the search path."""
        shadow_ddl.apply(cursor, dropped, created)
        if created:
            shadow_ddl.create_macros(cursor, new.macros)
        # DuckDB takes a dropped schema off the path for good.
        if any(isinstance(each, Schema) for each in (*dropped, *created)):
            path = ",".join(identifier(each) for each in self.search_path if each in new.schemas)
            cursor.run(f"SET search_path = {literal(path)}")


def check_syntax(cursor: EngineCursor, text: str) -> None:
    """Raise the error of DuckDB's parser, if that rejects this SQL text."""
    with translated:
        cursor.raw.extract_statements(text)


def _only_in(one: Definitions, other: Definitions) -> list[Definition]:
    """Return the definitions of `one` that `other` lacks, or has in another form."""
    others = _shadowed_by_id(other)
    pairs = ((each, others.get(id_)) for id_, each in _shadowed_by_id(one).items())
    return [each for each, counterpart in pairs if each is not counterpart and each != counterpart]


def _shadowed_by_id(definitions: Definitions) -> dict[str, Definition]:
    """Return what DuckDB is to list. That is not the views of self-tuning, which nobody named."""
    return {table.id: table for table in definitions.index_tables} | {
        id_: each
        for id_, each in definitions.by_id.items()
        if not (isinstance(each, View) and each.is_tuned)
    }


def _named(definitions: list[Definition], names: Set[str]) -> list[Definition]:
    """Return the tables and views that have one of the names, and all other definitions.

    A macro that was left out would be created along with the others, and then never dropped.
    """
    always = Schema | SchemaObject
    return [
        each for each in definitions if isinstance(each, always) or fold_case(each.name) in names
    ]
