"""What a query is planned for."""

from typing import NamedTuple


class Purpose(NamedTuple):
    """The query may be part of a larger `statement`; of an empty one, if it is ours.

    `private` asks for the cursor that has the temporary objects. `as_written` is for a statement
    that is no query: it is left as it is, and sees whole tables. `is_shown` says that DuckDB's plan
    is to be printed. `clock` has functions that the caller's SQL may call. A query of ours is in
    the history only if it `stands_for` a statement of the user's. If it `may_spread`, workers may
    run most of it at once.
    """

    statement: str | None = None
    private: bool = False
    as_written: bool = False
    is_shown: bool = False
    clock: frozenset[str] = frozenset()
    stands_for: str = ""
    may_spread: bool = True

    @property
    def is_ours(self) -> bool:
        return self.statement == ""

    @property
    def is_recorded(self) -> bool:
        return not self.is_shown and (not self.is_ours or bool(self.stands_for))


TO_ANSWER = Purpose()
OURS = Purpose(statement="")
