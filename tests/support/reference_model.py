"""The model of a lake's tables, in plain DuckDB.

Each state of a table is a DuckDB table that never changes. Its hidden column `uid` follows a row
as its id does, so the model also knows which transactions must conflict.
"""

import itertools
from dataclasses import dataclass, replace

from oracle import plain_duckdb

NEW_UID = "nextval('uids')"


@dataclass(frozen=True)
class State:
    identity: int
    generation: int
    rows: str


class Model:
    def __init__(self):
        self._duck = plain_duckdb()
        self._duck.execute("CREATE SEQUENCE uids")
        self._numbers = itertools.count(1)

    def created(self, query, replaces=None):
        rows = self._table(f"SELECT {NEW_UID} AS uid, * FROM ({query})")
        identity = replaces.identity if replaces else next(self._numbers)
        return State(identity, next(self._numbers), rows)

    def edited(self, state, sql):
        """`@` stands for the table."""
        rows = self._table(f"FROM {state.rows}")
        self._duck.execute(sql.replace("@", rows))
        return replace(state, rows=rows)

    def renewed(self, state):
        return replace(state, generation=next(self._numbers))

    def cloned(self, state):
        return replace(self.renewed(state), identity=next(self._numbers))

    def select(self, state, condition="true"):
        query = f"SELECT * EXCLUDE (uid) FROM {state.rows} WHERE {condition} ORDER BY ALL"
        return self._duck.execute(query).fetchall()

    def changes(self, before, after):
        sides = (
            f"""SELECT '{change}', k, n, s FROM {one.rows}
                WHERE {before.generation != after.generation} OR uid NOT IN {_uids_of(other)}"""
            for change, one, other in (("insert", after, before), ("delete", before, after))
        )
        return self._duck.execute(" UNION ALL ".join(sides) + " ORDER BY ALL").fetchall()

    def columns(self, state):
        return [row[:2] for row in self._duck.execute(f"DESCRIBE {state.rows}").fetchall()]

    def is_same(self, one, other):
        return self._essence(one) == self._essence(other)

    def clash(self, base, ours, theirs):
        """Whether both have changed or deleted one of the base's rows."""
        return bool(self._uids(base) - self._uids(ours) - self._uids(theirs))

    def merged(self, base, ours, theirs):
        """What a commit leaves. It fails for one that should have been refused."""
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

    def _essence(self, state):
        return state and (state.generation, self.columns(state), self._uids(state))

    def _uids(self, state):
        rows = self._duck.execute(_uids_of(state)).fetchall() if state else ()
        return {uid for (uid,) in rows}


def _uids_of(state):
    return f"(SELECT uid FROM {state.rows})"
