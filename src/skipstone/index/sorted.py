"""The `sorted` layout: by the first key, then the next. Best for filters on the first key."""

from collections.abc import Callable

from skipstone.index.handler import IndexSpec, Keys


class Sorted:
    """The index kind of a copy whose rows are sorted by the index keys themselves.

    Other kinds of copy sort by a *curve*, which maps several keys to one position. This one has
    none.
    """

    kind = "sorted"
    options = ()

    def check(self, spec: IndexSpec) -> None:
        pass

    def curve(self, spec: IndexSpec, sample: Callable[[], Keys]) -> None:
        return None
