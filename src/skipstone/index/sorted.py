"""`sorted`: by the first key, then the next. Best for lookups and ranges on the first key."""

from collections.abc import Callable

from skipstone.index.handler import IndexSpec, Keys, refuse_options


class Sorted:
    kind = "sorted"

    def check(self, spec: IndexSpec) -> None:
        refuse_options(self.kind, spec)

    def curve(self, spec: IndexSpec, sample: Callable[[], Keys]) -> None:
        return None
