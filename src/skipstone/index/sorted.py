"""The `sorted` layout: by the first key, then the next. Best for filters on the first key."""

from collections.abc import Callable

from skipstone.index.handler import IndexSpec, Keys


class Sorted:
    """A copy handler that needs no curve: the rows are sorted by the keys themselves."""

    kind = "sorted"
    options = ()

    def check(self, spec: IndexSpec) -> None:
        pass

    def curve(self, spec: IndexSpec, sample: Callable[[], Keys]) -> None:
        return None
