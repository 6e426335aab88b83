"""The kinds of index that this process knows, by name.

A kind's handler is the object that implements it. A kind is built in, registered with
`register_index`, or loaded on first use from an installed package's entry point.
"""

from collections.abc import Collection
from contextlib import suppress
from functools import cache

from skipstone.common.identifiers import fold_case
from skipstone.errors import Error, InterfaceError, ProgrammingError, did_you_mean
from skipstone.index.bitmap import Bitmap
from skipstone.index.bloom import Bloom
from skipstone.index.compact import Compact
from skipstone.index.handler import CopyHandler, Handler, IndexSpec, SummaryHandler
from skipstone.index.kdtree import KdTree
from skipstone.index.ngram import Ngram
from skipstone.index.sorted import Sorted
from skipstone.index.zorder import ZOrder
from skipstone.model.state.layout import Layout

ENTRY_POINTS = "skipstone.indexes"

_COPIES: dict[str, CopyHandler] = {}
_SUMMARIES: dict[str, SummaryHandler] = {}


def register_index(handler: Handler) -> None:
    """Make `CREATE INDEX ... USING handler.kind` available in this process."""
    if isinstance(handler, type) or not isinstance(handler, CopyHandler | SummaryHandler):
        raise InterfaceError(
            "An index handler is an object with `kind` and `check`, and either `curve`, or "
            "`summarize` and `probe`."
        )
    kind = fold_case(handler.kind)
    if (known := _COPIES.get(kind) or _SUMMARIES.get(kind)) is not None:
        if type(known) is not type(handler):
            raise InterfaceError(f'The index kind "{handler.kind}" is already registered.')
    elif isinstance(handler, SummaryHandler):
        _SUMMARIES[kind] = handler
    else:
        _COPIES[kind] = handler


def handler_of(kind: str) -> Handler:
    """Return the handler of a kind, loading its plug-in if need be, or raise ProgrammingError."""
    if kind not in _COPIES and kind not in _SUMMARIES:
        _load_plug_in(kind)
    if (handler := _COPIES.get(kind) or _SUMMARIES.get(kind)) is None:
        kinds = [*_COPIES, *_SUMMARIES]
        raise ProgrammingError(
            f'Unknown index kind "{kind}".{did_you_mean(kind, kinds)} '
            f"The kinds are {', '.join(kinds)}."
        )
    return handler


def is_known(layout: Layout) -> bool:
    """Whether this process has a handler for the layout. Without one, the index falls behind."""
    kind, handlers = layout.kind or "", _SUMMARIES if layout.is_summary else _COPIES
    if kind not in handlers:
        _try_to_load_plug_in(kind)
    return kind in handlers


def copy_handler(layout: Layout) -> CopyHandler:
    return _COPIES[_kind_of(layout)]


def summary_handler(layout: Layout) -> SummaryHandler:
    return _SUMMARIES[_kind_of(layout)]


def options_of(handler: Handler) -> Collection[str] | None:
    """Return the names of the options that the handler takes, or None if it does not say."""
    return getattr(handler, "options", None)


def check_index(layout: Layout) -> None:
    """Raise ProgrammingError if the index's kind is unknown, or refuses its keys or options."""
    handler = handler_of(layout.kind or "")
    known = options_of(handler)
    for name in layout.options:
        if known is not None and name not in known:
            raise ProgrammingError(
                f'A {layout.kind} index has no option "{name}".{did_you_mean(name, known)}'
            )
    handler.check(spec_of(layout))


def spec_of(layout: Layout) -> IndexSpec:
    """Return the description of a layout that its handler gets."""
    types = tuple(column.type.text for column in layout.key_columns)
    return IndexSpec(tuple(key.descending for key in layout.keys), layout.options, types)


def _kind_of(layout: Layout) -> str:
    """Return the layout's kind, after checking that its handler fits: for copies or summaries."""
    handler_of(kind := layout.kind or "")
    if not is_known(layout):
        raise ProgrammingError(f'Index "{layout.name}" was made by another kind named "{kind}".')
    return kind


@cache
def _try_to_load_plug_in(kind: str) -> None:
    with suppress(Error):
        _load_plug_in(kind)


def _load_plug_in(kind: str) -> None:
    """Load and register the plug-in for a kind, if one is installed.

    An entry point has the name of its kind, so no other package's code is run.
    """
    from importlib.metadata import entry_points  # slow to import, and seldom needed

    for entry in (
        each for each in entry_points(group=ENTRY_POINTS) if fold_case(each.name) == kind
    ):
        try:
            found = entry.load()
            register_index(found() if isinstance(found, type) else found)
        except Exception as error:
            raise InterfaceError(f'The index plug-in "{entry.value}" failed: {error}') from error


for _built_in in (Sorted(), ZOrder(), KdTree(), Bloom(), Ngram(), Compact(), Bitmap()):
    register_index(_built_in)
