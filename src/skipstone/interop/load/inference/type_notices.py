"""Notices for columns that stay text because of a few outliers among numbers or times."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Mapping

from skipstone.engine.cursor import EngineCursor
from skipstone.interop.load.inference.value_profile import (
    ABSENT,
    ISO_DATES,
    ZONED,
    UntypedColumn,
    ValueKinds,
    classify_cells,
)

_log = logging.getLogger("skipstone")

_SAMPLE_ROWS = 256
_MAX_NOTICES = 10
_SHOWN_CHARACTERS = 60
_SHORT_NUMBERS = ValueKinds.INTEGER | ValueKinds.ONE_POINT | ValueKinds.ONE_COMMA
# The kinds of value that can share a type.
_FAMILIES = (
    (
        "numbers",
        _SHORT_NUMBERS
        | ValueKinds.FRACTION
        | ValueKinds.GROUPED_FRACTION
        | ValueKinds.COMMAS
        | ValueKinds.CODE,
    ),
    ("numbers", _SHORT_NUMBERS | ValueKinds.COMMA_FRACTION | ValueKinds.POINTS),
    ("numbers", ValueKinds.INTEGER | ValueKinds.LONG_INTEGER),
    ("dates", ISO_DATES | ValueKinds.NANOSECONDS | ValueKinds.SPELLED_DATE),
    ("times with a zone", ZONED),
    ("times", ValueKinds.TIME),
)
# Digits alone, as in the postal code 00501, are text on purpose.
_IS_CODE = f"kind = {ValueKinds.TEXT.value} AND regexp_full_match(cell, '[0-9]+')"
_EXAMPLE = f"min(cell) FILTER (NOT ({_IS_CODE}))"


def report_outliers(
    cursor: EngineCursor,
    source: str,
    texts: Mapping[str, UntypedColumn],
    seen: Mapping[str, ValueKinds],
) -> None:
    """Give a notice for each column of which at least half the first values could have a type.

    There are at most `_MAX_NOTICES`. `seen` has the kinds of value in each column of the query
    `source`.
    """
    names = [
        name
        for name, text in texts.items()
        if any(seen[name] & text.may_be & family for _, family in _FAMILIES)
    ]
    if not names:
        return
    is_present = f"kind & {ABSENT.value} = 0"
    # Not the first rows, but the first with a value: a column may start with a long gap.
    has_value = f"coalesce({', '.join(f'({texts[name].sql})' for name in names)}) IS NOT NULL"
    sample = f"FROM ({source}) WHERE {has_value} LIMIT {_SAMPLE_ROWS}"
    cells = classify_cells(sample, [texts[name].sql for name in names])
    counts: dict[str, dict[int, int]] = defaultdict(dict)
    examples: dict[tuple[str, int], str | None] = {}
    query = f"SELECT column_at, kind, count(*), {_EXAMPLE} FROM ({cells}) WHERE {is_present}"
    for position, kinds, count, example in cursor.run(f"{query} GROUP BY ALL ORDER BY ALL"):
        counts[names[position]][kinds], examples[names[position], kinds] = count, example
    families = [(n, *found) for n in names if (found := _family(counts[n], seen[n], texts[n]))]
    for name, kind, family in families[:_MAX_NOTICES]:
        outliers = [examples[name, kinds] for kinds in counts[name] if not kinds & family]
        if not outliers:  # they come after the sample
            cells = classify_cells(source, [texts[name].sql], skipping=family & seen[name])
            first = f"FROM ({cells}) WHERE kind & {(family | ABSENT).value} = 0 LIMIT 16"
            outliers = [cell for (cell,) in cursor.run(f"SELECT {_EXAMPLE} FROM ({first})")]
        if outlier := next(filter(None, outliers), None):
            report_outlier(name, kind, outlier)


def report_outlier(name: str, kind: str, cell: str) -> None:
    shown = cell[:_SHOWN_CHARACTERS]
    _log.warning("Column \"%s\" stays text: among its %s, it has '%s'.", name, kind, shown)


def _family(
    counts: Mapping[int, int], seen: ValueKinds, text: UntypedColumn
) -> tuple[str, ValueKinds] | None:
    """Return the family of at least half the counted cells, if the column has other cells too."""

    def size(family: ValueKinds) -> int:
        return sum(count for kinds, count in counts.items() if kinds & family & text.may_be)

    kind, family = max(_FAMILIES, key=lambda each: size(each[1]))
    is_most = 2 * size(family) >= sum(counts.values()) > 0
    return (kind, family) if is_most and seen not in family | ABSENT else None
