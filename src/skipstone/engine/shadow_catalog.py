"""The lake's definitions, repeated in DuckDB's own catalog with every table empty.

So DuckDB itself answers DESCRIBE and information_schema, and words the errors in users' SQL. No
query may read these empty tables: each reference is either replaced in the text, or exposed.
"""

from collections.abc import Iterator, Sequence, Set
from contextlib import contextmanager

from skipstone.common.identifiers import CATALOG, fold_case
from skipstone.engine.cursor import EngineCursor
from skipstone.engine.engine import Engine
from skipstone.engine.error_translation import translated
from skipstone.model.schema.definitions import Definition, Schema, Table, View
from skipstone.model.state.snapshot import Definitions, Snapshot
from skipstone.sql.codegen.ddl import comments_on, create_relation, full_name
from skipstone.sql.quoting import identifier, literal


class ShadowCatalog:
    def __init__(self, engine: Engine) -> None:
        self.search_path: tuple[str, ...] = ()
        self._engine = engine
        self._shown: Snapshot | None = Snapshot()  # None after a change that was cut short

    def follow(self, committed: Snapshot) -> None:
        """Show this version's definitions to every cursor, unless a later one's are shown."""
        if self.shows(committed.definitions):
            return
        with self._engine.home() as home:
            shown = self._shown
            if shown and shown.lineage is committed.lineage and committed.version < shown.version:
                return
            old, new = (shown or Snapshot()).definitions, committed.definitions
            self._shown = None
            with home.transaction():
                if shown is None:
                    _clear(home)
                self._change(home, _only_in(old, new), _only_in(new, old), new)
            if shown is None or old.schemas != new.schemas:
                self._engine.renew_cursors()  # a USE may name a schema that was not shown yet
            self._shown = Snapshot(committed.version, new, lineage=committed.lineage)

    def shows(self, definitions: Definitions) -> bool:
        shown = self._shown
        return shown is not None and shown.definitions is definitions

    @contextmanager
    def showing(
        self,
        cursor: EngineCursor,
        base: Snapshot,
        definitions: Definitions,
        names: Set[str] | None,
        exposed: Sequence[View],
    ) -> Iterator[None]:
        """This cursor alone sees these definitions, with `exposed` for the tables of their ids.

        So a transaction sees its own. Given `names`, other tables and views are left as they are.
        It keeps the other threads from the home meanwhile.
        """
        with self._engine.home():
            self.follow(base)
            shown = (self._shown or base).definitions
            if exposed:
                definitions = Definitions([*definitions.by_id.values(), *exposed])
            if definitions is shown:
                yield
                return
            gone, come = _only_in(shown, definitions), _only_in(definitions, shown)
            if names is not None and not any(isinstance(each, Schema) for each in gone):
                gone, come = _named(gone, names), _named(come, names)
            with cursor.transaction():
                self._change(cursor, gone, come, definitions)
                yield
                self._change(cursor, come, gone, shown)

    def _change(
        self,
        cursor: EngineCursor,
        gone: Sequence[Definition],
        come: Sequence[Definition],
        new: Definitions,
    ) -> None:
        _apply(cursor, gone, come)
        # DuckDB takes a dropped schema off the path for good.
        if any(isinstance(each, Schema) for each in (*gone, *come)):
            path = ",".join(identifier(each) for each in self.search_path if each in new.schemas)
            cursor.run(f"SET search_path = {literal(path)}")


def check_syntax(cursor: EngineCursor, text: str) -> None:
    """Raise the error of DuckDB's parser, if it has one."""
    with translated:
        cursor.raw.extract_statements(text)


def _clear(cursor: EngineCursor) -> None:
    relations = "table_type, table_schema, table_name FROM information_schema.tables"
    for kind, *name in cursor.run(f"SELECT {relations} WHERE table_catalog = ?", [CATALOG]):
        cursor.run(f"DROP {kind.removeprefix('BASE ')} {identifier(CATALOG, *name)}")
    schemas = "schema_name FROM duckdb_schemas() WHERE database_name = ? AND NOT internal"
    for (name,) in cursor.run(f"SELECT {schemas} AND schema_name <> 'main'", [CATALOG]):
        cursor.run(f"DROP SCHEMA {identifier(CATALOG, name)}")


def _only_in(one: Definitions, other: Definitions) -> list[Definition]:
    others = _mirrored(other)
    pairs = ((each, others.get(id_)) for id_, each in _mirrored(one).items())
    return [each for each, twin in pairs if each is not twin and each != twin]


def _mirrored(definitions: Definitions) -> dict[str, Definition]:
    return {**{table.id: table for table in definitions.index_tables}, **definitions.by_id}


def _named(definitions: list[Definition], names: Set[str]) -> list[Definition]:
    return [
        each for each in definitions if isinstance(each, Schema) or fold_case(each.name) in names
    ]


def _apply(cursor: EngineCursor, gone: Sequence[Definition], come: Sequence[Definition]) -> None:
    for each in sorted(gone, key=lambda each: isinstance(each, Schema)):
        if isinstance(each, Schema):
            cursor.run(f"DROP SCHEMA {identifier(CATALOG, each.name)}")
        elif isinstance(each, Table | View):
            cursor.run(f"DROP {'TABLE' if isinstance(each, Table) else 'VIEW'} {full_name(each)}")
    for each in sorted(come, key=lambda each: not isinstance(each, Schema)):
        if isinstance(each, Schema):
            cursor.run(f"CREATE SCHEMA {identifier(CATALOG, each.name)}")
        elif isinstance(each, Table | View):
            cursor.run(create_relation(each))
            for statement in comments_on(each) if isinstance(each, Table) else ():
                cursor.run(statement)
