"""The index kinds that this process knows."""

from skipstone.errors import InterfaceError, ProgrammingError, did_you_mean
from skipstone.index.handler import CopyHandler, IndexSpec
from skipstone.index.kdtree import KdTree
from skipstone.index.sorted import Sorted
from skipstone.index.zorder import ZOrder
from skipstone.model.layout import Layout
from skipstone.model.names import fold

_HANDLERS: dict[str, CopyHandler] = {each.kind: each for each in (Sorted(), ZOrder(), KdTree())}


def register_index(handler: CopyHandler) -> None:
    """Make `CREATE INDEX ... USING handler.kind` available in this process."""
    if not isinstance(handler, CopyHandler):
        raise InterfaceError("An index handler needs `kind`, `check` and `curve`.")
    if type(_HANDLERS.setdefault(fold(handler.kind), handler)) is not type(handler):
        raise InterfaceError(f'The index kind "{handler.kind}" is already registered.')


def is_known(kind: str) -> bool:
    return kind in _HANDLERS


def handler_of(kind: str) -> CopyHandler:
    if kind not in _HANDLERS:
        raise ProgrammingError(
            f'Unknown index kind "{kind}".{did_you_mean(kind, _HANDLERS)} '
            f"The kinds are {', '.join(_HANDLERS)}."
        )
    return _HANDLERS[kind]


def spec_of(layout: Layout) -> IndexSpec:
    return IndexSpec(tuple(key.descending for key in layout.keys), layout.options)
