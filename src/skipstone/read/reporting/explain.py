"""The text of EXPLAIN: which layout was chosen for each table, why, and what was skipped.

It also redacts DuckDB's own plan, for users who may not see files' paths or deleted values.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from skipstone.common.formatting import counted
from skipstone.model.state.layout import Layout
from skipstone.plan.access_path import AccessPath, LayoutOption
from skipstone.plan.expr.expressions import columns_in
from skipstone.plan.expr.predicates import comparisons_in
from skipstone.plan.pruning.index_pruning import IndexPruningStats
from skipstone.read.reporting.scan_stats import Scan

_MEASUREMENT = re.compile(
    r"~?[\d,]+ rows?( +[\d.]+\w+)?"
    r"|(Total Time|Data Read|Total Files Read|Row Groups Scanned):[\w ./]+"
)


def size_text(size: float) -> str:
    """Return a size in decimal units: 1,234 bytes are "1.2 kB", and 12,345 are "12 kB"."""
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.{0 if unit == 'B' or size >= 10 else 1}f} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"


def describe(
    access_paths: Sequence[AccessPath], fallback_reason: str, views: Sequence[str] = ()
) -> str:
    """Return Skipstone's part of EXPLAIN, with a section for each table reference.

    Args:
        fallback_reason: Why the query takes the full-scan fallback, or empty if it does not.
        views: A line for each materialized view that was not used.
    """
    sections = [_describe_path(access_path) for access_path in access_paths] or [
        "Reads no table of the lake."
    ]
    if fallback_reason and access_paths:
        sections.insert(0, f"This query reads whole tables, since {fallback_reason}.")
    if views:
        sections.append("\n  ".join(["materialized views", *views]))
    return "\n\n".join(sections)


def describe_path_taken(direct: Layout | None) -> str:
    """Return a line on who answers the query. `direct` is the layout of a direct lookup, if any."""
    if direct is None:
        return "Path: through DuckDB."
    return (
        f"Path: a direct lookup in {direct.name}, once the query has been repeated. "
        "Until then, and for many rows, through DuckDB."
    )


def describe_traffic(used: Counter[str]) -> str:
    """Return a line on the use of S3 and the disk cache. DuckDB's own cache is not counted."""
    requests, hits = used["requests"], used["hits"]
    return (
        f"S3: {counted(requests, 'request')}, {size_text(used['bytes'])}. "
        f"Cache: {counted(hits, 'hit')} of {counted(hits + used['misses'], 'page')}."
    )


def redact_paths(plan: str, location: str) -> str:
    """Return DuckDB's plan with the cells blanked that show part of a file's path."""
    marks = (".parquet", *(word for word in location.split() if "/" in word))
    cells = (" " * len(c) if any(m in c for m in marks) else c for c in plan.split("│"))
    return "│".join(cells)


def reads_deleted_rows(access_path: AccessPath) -> bool:
    return any(
        access_path.table_data.deleted.count_in(each.cube) for each in access_path.chosen.selections
    )


def redact_constants(plan: str) -> str:
    """Return DuckDB's plan with every digit masked, except in its counts and times.

    DuckDB derives filters from the bounds of a file, which may be the values of deleted rows.
    """
    cells = plan.split("│")
    return "│".join(
        c if _MEASUREMENT.fullmatch(c.strip()) else re.sub(r"\d", "?", c) for c in cells
    )


def _describe_path(access_path: AccessPath) -> str:
    scan, request = Scan.of(access_path), access_path.request
    tested = dict.fromkeys(
        c.name for test in comparisons_in(request.predicate) for c in columns_in(test.subject)
    )
    facts = [
        ("why", access_path.reason + _cost(access_path.chosen)),
        ("filters on", ", ".join(tested) or "no column"),
        *access_path.notes,
        *_summary_facts(access_path.index_stats or IndexPruningStats()),
        ("cubes", _share(scan.cubes_read, scan.cubes_total)),
        ("files", _share(scan.files_read, scan.files_total)),
        ("blocks", _share(scan.blocks_read, scan.blocks_total)),
        ("rows", _share(scan.rows_read, access_path.chosen.rows_total)),
        ("bytes", f"at most {size_text(scan.bytes_read)}, in {len(request.columns)} of "
                  f"{len(request.table.columns)} columns"),
    ]  # fmt: skip
    if access_path.cached_rows:
        facts.append(("cache", f"{access_path.cached_rows:,} rows come from the scan cache"))
    if access_path.chosen.tail.cubes:
        newer = access_path.chosen.rows_total - access_path.chosen.cubes.rows
        files = f"{scan.tail_files_read:,} of {access_path.chosen.tail.files:,} files"
        facts.append(("tail", f"{newer:,} newer rows are still only in the table; {files} read"))
    if scan.log_rows:
        facts.append(("log", f"{scan.log_rows:,} newest rows are in no file yet"))
    if deleted := sum(
        access_path.table_data.deleted.count_in(each.cube) for each in access_path.chosen.selections
    ):
        facts.append(("deleted", f"{deleted:,} rows of these cubes are deleted, and filtered out"))
    for i, rejected in enumerate(access_path.rejected):
        facts.append(
            ("" if i else "passed over", f"{_title(rejected.layout)}: {_why_rejected(rejected)}")
        )
    lines = [f"  {label:<12} {text}" for label, text in facts]
    if access_path.stands_for:
        return "\n".join(
            [f"{access_path.stands_for.name}: reads view {request.table.name}", *lines]
        )
    name = request.table.name + (
        f" at version {request.past_snapshot.version}" if request.past_snapshot else ""
    )
    return "\n".join([f"{name}: reads {_title(access_path.chosen.layout)}", *lines])


def _summary_facts(removed: IndexPruningStats) -> Iterator[tuple[str, str]]:
    for name, remark in removed.remarks.items():
        counts = f"removed {removed.files[name]:,} files and {removed.blocks[name]:,} blocks"
        yield "summary", f"{name}: {remark or counts}"


def _title(layout: Layout) -> str:
    order = layout.order_text
    return f"index {layout.name} ({order})" if layout.is_copy else f"the table ({order})"


def _share(read: int, total: int) -> str:
    skipped = f", {total - read:,} skipped ({(total - read) / total:.1%})" if read < total else ""
    return f"{read:,} of {total:,}{skipped}"


def _cost(candidate: LayoutOption) -> str:
    return f" (cost {size_text(candidate.cost)})" if candidate.cost else ""


def _why_rejected(rejected: LayoutOption) -> str:
    if not rejected.is_costed:
        return rejected.rejection or "not considered"
    files = round(sum(len(each.file_numbers()) * each.scale for each in rejected.selections))
    total = rejected.cubes.files + rejected.tail.files
    verdict = f"{rejected.rejection}; " if rejected.rejection else ""
    return f"{verdict}{files:,} of {total:,} files{_cost(rejected)}"
