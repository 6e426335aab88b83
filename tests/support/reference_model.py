"""A model of a lake's tables in plain DuckDB, with which simulation.py compares the lake.

Each state of a table is a DuckDB table that never changes. Its hidden column `uid` follows a row as
its row id does, so the model also knows which transactions must conflict.
"""

import itertools
from dataclasses import dataclass, replace

from oracle import plain_duckdb

NEW_UID = "nextval('uids')"


@dataclass(frozen=True)
class State:
    """One table at one moment. None stands for a table that does not exist.

    Attributes:
        identity: Tells tables apart. A replaced table keeps it, and a clone gets a new one.
        generation: Changes whenever all the rows are replaced.
        rows: The name of the DuckDB table that holds the rows.
    """

    identity: int
    generation: int
    rows: str


class Model:
    """Derives states of tables from earlier ones, and answers queries on them."""

    def __init__(self):
        self._duck = plain_duckdb()
        self._duck.execute("CREATE SEQUENCE uids")
        self._numbers = itertools.count(1)

    def created(self, query, replaces=None):
        """Return the state of a table made from a query, perhaps in place of another state."""
        rows = self._table(f"SELECT {NEW_UID} AS uid, * FROM ({query})")
        identity = replaces.identity if replaces else next(self._numbers)
        return State(identity, next(self._numbers), rows)

    def edited(self, state, sql):
        """Return the state after a statement, in which `@` stands for the table."""
        rows = self._table(f"FROM {state.rows}")
        self._duck.execute(sql.replace("@", rows))
        return replace(state, rows=rows)

    def renewed(self, state):
        """Return the same rows in a new generation."""
        return replace(state, generation=next(self._numbers))

    def cloned(self, state):
        return replace(self.renewed(state), identity=next(self._numbers))

    def select(self, state, condition="true"):
        query = f"SELECT * EXCLUDE (uid) FROM {state.rows} WHERE {condition} ORDER BY ALL"
        return self._duck.execute(query).fetchall()

    def changes(self, before, after):
        """Return the rows that `changes()` should give between two states."""
        sides = (
            f"""SELECT '{change}', k, n, s FROM {one.rows}
                WHERE {before.generation != after.generation} OR uid NOT IN {_uids_of(other)}"""
            for change, one, other in (("insert", after, before), ("delete", before, after))
        )
        return self._duck.execute(" UNION ALL ".join(sides) + " ORDER BY ALL").fetchall()

    def columns(self, state):
        return [row[:2] for row in self._duck.execute(f"DESCRIBE {state.rows}").fetchall()]

    def is_same(self, one, other):
        """Whether two states have the same generation, columns and row ids."""
        return self._comparison_key(one) == self._comparison_key(other)

    def clash(self, base, ours, theirs):
        """Whether `ours` and `theirs` have both changed or deleted the same row of `base`."""
        return bool(self._uids(base) - self._uids(ours) - self._uids(theirs))

    def merged(self, base, ours, theirs):
        """Return the state that a commit leaves, and assert that the commit was allowed.

        Args:
            base: The table as the transaction found it.
            ours: The table as the transaction left it.
            theirs: The table as others have committed it meanwhile.
        """
        if self.is_same(base, ours):
            return theirs
        if base == theirs:
            return ours
        if not (base and ours) or base.generation != ours.generation:
            assert self._uids(base) == self._uids(theirs), "another's write was lost"
            return ours
        assert theirs and theirs.generation == base.generation
        assert self.columns(theirs) == self.columns(base)
        assert not self.clash(base, ours, theirs), "two transactions changed one row"
        kept = ", ".join(n for n, _ in self.columns(ours) if n in dict(self.columns(theirs)))
        return self.edited(
            ours,
            f"""DELETE FROM @ WHERE uid IN {_uids_of(base)} AND uid NOT IN {_uids_of(theirs)};
                INSERT INTO @ BY NAME SELECT {kept}
                FROM {theirs.rows} WHERE uid NOT IN {_uids_of(base)}""",
        )

    def _table(self, query):
        name = f"state_{next(self._numbers)}"
        self._duck.execute(f"CREATE TABLE {name} AS {query}")
        if "x" in self._duck.table(name).columns:
            self._duck.execute(f"ALTER TABLE {name} ALTER x SET DEFAULT 7")
        return name

    def _comparison_key(self, state):
        return state and (state.generation, self.columns(state), self._uids(state))

    def _uids(self, state):
        rows = self._duck.execute(_uids_of(state)).fetchall() if state else ()
        return {uid for (uid,) in rows}


def _uids_of(state):
    return f"(SELECT uid FROM {state.rows})"
