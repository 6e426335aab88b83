"""`sorted`: by the first key, then the next. Best for lookups and ranges on the first key."""

from collections.abc import Callable

from skipstone.index.handler import IndexSpec, Keys


class Sorted:
    kind = "sorted"
    options = ()

    def check(self, spec: IndexSpec) -> None:
        pass

    def curve(self, spec: IndexSpec, sample: Callable[[], Keys]) -> None:
        return None
