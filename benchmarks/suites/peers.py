"""The parts that compare Skipstone with other systems, which `--only peers` runs."""

import statistics
from argparse import Namespace
from pathlib import Path

from cases import comparison
from cases import everyday as everyday_case
from cases.start_up import time_start
from cases.tpch import TABLES, Warehouse, query_texts
from harness import data
from harness.report import Figures, print_table
from harness.tables import lineitem_table
from harness.workload import CLASSES, RUNS
from systems.skipstone import Skipstone


def sf1(arguments: Namespace, work: Path) -> Figures:
    """The classes a to e on every system at SF1. This part draws the chart."""
    results = comparison.time_at_rest(data.lineitem(arguments.data, 1), work / "all", 1, RUNS[1])
    if arguments.chart:
        from chart import draw

        draw(results, arguments.chart)
    return _report_comparison("SF1", results)


def sf10(arguments: Namespace, work: Path) -> Figures:
    """The classes a to e on every system at SF10."""
    source = data.lineitem(arguments.data, 10)
    return _report_comparison("SF10", comparison.time_at_rest(source, work / "all", 10, RUNS[10]))


def changing(arguments: Namespace, work: Path) -> Figures:
    """The classes a to e between upserts, at SF1."""
    source = data.lineitem(arguments.data, 1)
    return _report_comparison(
        "SF1 under upserts", comparison.time_under_upserts(source, work / "all", 1)
    )


def changing10(arguments: Namespace, work: Path) -> Figures:
    """The classes a to e between upserts, at SF10."""
    source = data.lineitem(arguments.data, 10)
    return _report_comparison(
        "SF10 under upserts", comparison.time_under_upserts(source, work / "all", 10)
    )


def steady(arguments: Namespace, work: Path) -> Figures:
    """The classes a to d after a warm-up, on the fastest systems at SF1."""
    return _report_steady(arguments, work, 1)


def steady10(arguments: Namespace, work: Path) -> Figures:
    """The same at SF10."""
    return _report_steady(arguments, work, 10)


def _report_steady(arguments: Namespace, work: Path, scale: int) -> Figures:
    """Print the times, and return Skipstone's lead over the fastest peer of each class."""
    found = comparison.time_steadily(data.lineitem(arguments.data, scale), work / "all", scale)
    figures = []
    for state, results in zip(("at rest", "under upserts"), found, strict=True):
        _report_comparison(title := f"SF{scale}, warm, {state}", results)
        ours = results.pop(Skipstone.name)
        leads = (min(each[name] for each in results.values()) / ours[name] for name in CLASSES)
        figures.append((f"{title}: a to d", ", ".join(f"{each:.1f}x" for each in leads)))
    return figures


def tpch(arguments: Namespace, work: Path) -> Figures:
    """TPC-H at SF1 against a DuckDB file, with no index and then self-tuned."""
    return _tpch(arguments, work, 1)


def tpch10(arguments: Namespace, work: Path) -> Figures:
    """The same at SF10."""
    return _tpch(arguments, work, 10)


def tpcds(arguments: Namespace, work: Path) -> Figures:
    """The same for TPC-DS at SF1."""
    if arguments.tpcds is None:
        return [("TPC-DS", "not measured without --tpcds")]
    texts = query_texts(arguments.tpcds, has_parameters=False)
    return _untuned_and_tuned("TPC-DS SF1", Warehouse(data.tpcds(arguments.data), texts, work))


def _tpch(arguments: Namespace, work: Path, scale: int) -> Figures:
    if arguments.tpch is None:
        return [("TPC-H", "not measured without --tpch")]
    sources = [data.table(arguments.data, scale, name) for name in TABLES]
    texts = query_texts(arguments.tpch, has_parameters=True)
    return _untuned_and_tuned(f"TPC-H SF{scale}", Warehouse(sources, texts, work))


def _untuned_and_tuned(title: str, case: Warehouse) -> Figures:
    with case.db:
        uncached, passes = case.first_pass_with_no_cache(), case.passes()
        plain, plain_disk = case.times(), case.disk()
        seconds = case.tune()
        case.passes()
        tuned, tuned_disk = case.times(), case.disk()
    rows = [(name, *(f"{ms:.0f}" for ms in (*plain[name], *tuned[name]))) for name in plain]
    print_table((f"{title}, ms", "no index", "DuckDB", "tuned", "DuckDB"), rows)
    listed = ", ".join(f"{ms / 1000:.1f} s" for ms in passes)
    figures = [(f"{title}, the first passes", f"{listed}; {uncached / 1000:.1f} s with no cache")]
    for design, times, disk in (("no index", plain, plain_disk), ("tuned", tuned, tuned_disk)):
        mean = statistics.geometric_mean(ours / theirs for ours, theirs in times.values())
        ours, theirs = map(sum, zip(*times.values(), strict=True))
        figure = f"{mean:.2f}x its time; in all {ours:,.0f} ms and {theirs:,.0f} ms; "
        figure += f"{disk[0] / 1e6:,.0f} MB, and {disk[1] / 1e6:,.0f} MB of cache"
        figures.append((f"{title}, {design}, against {case.duck_bytes / 1e6:,.0f} MB", figure))
    # Each time counts in proportion to DuckDB's beside it, which cancels the machine's drift.
    changes = {name: a / b / (plain[name][0] / plain[name][1]) for name, (a, b) in tuned.items()}
    worst = max(changes, key=changes.__getitem__)
    figure = f"{seconds:.0f} s; at worst, {worst} takes {changes[worst]:.2f}x its untuned time"
    return [*figures, (f"{title}, the round of tuning", figure)]


def start(arguments: Namespace, work: Path) -> Figures:
    """A new process with one lookup, against one that only imports the same libraries."""
    Skipstone(lineitem_table(data.lineitem(arguments.data, 1)), work / "lake").db.close()
    ours, theirs, libraries = time_start(work / "lake")
    title = f"a new process with one lookup, against importing {', '.join(sorted(libraries))}"
    return [(title, f"{ours / theirs:.2f}x its time ({ours:.0f} ms and {theirs:.0f} ms)")]


def everyday(arguments: Namespace, work: Path) -> Figures:
    """An application's lookups and one-row writes, against DuckDB, SQLite and PostgreSQL."""
    case = everyday_case
    with case.systems(work) as systems:
        at_rest = [case.race(systems, each, 0) for each in case.LOOKUPS]
        pair = {name: systems[name] for name in ("Skipstone", "DuckDB")}
        writes = [case.race(pair, each, 0) for each in case.WRITES]
        changed = [case.race(pair, each, 1) for each in case.LOOKUPS]
        caches = {name: size for name, size, *_ in systems["Skipstone"]("SHOW CACHES", [])}

    def cells(times: dict[str, list[float]]) -> list[str]:
        return [f"{case.steady(each) * 1000:,.0f}" for each in times.values()]

    first = f"Skipstone, first {case.FIRST_RUNS}"
    header = "lookups, µs", first, *systems, *(f"{name} after writes" for name in pair)
    rows = []
    for each, before, after in zip(case.LOOKUPS, at_rest, changed, strict=True):
        mean = statistics.mean(before["Skipstone"][: case.FIRST_RUNS])
        rows.append((each.name, f"{mean * 1000:,.0f}", *cells(before), *cells(after)))
    print_table(header, rows)
    rows = [(each.name, *cells(times)) for each, times in zip(case.WRITES, writes, strict=True)]
    print_table(("durable writes of one row, µs", *pair), rows)
    return [("memory of the decoded blocks", f"{caches['blocks'] / 1e6:,.0f} MB")]


def _report_comparison(title: str, results: dict[str, dict[str, float]]) -> list[tuple[str, str]]:
    """Print every system's results, and return the ratio of Skipstone to the fastest peer."""
    ranked = sorted(results, key=lambda name: results[name]["mean"])
    rows = [
        (
            name,
            *(f"{x:,.{0 if x >= 100 else 1 if x >= 10 else 2}f}" for x in results[name].values()),
        )
        for name in ranked
    ]
    print_table((f"{title}, ms", *results[Skipstone.name]), rows)
    peer = next(name for name in ranked if name != Skipstone.name)
    ours, theirs = results[Skipstone.name]["mean"], results[peer]["mean"]
    figure = f"{max(ours / theirs, theirs / ours):.2f}x {'faster' if ours < theirs else 'slower'}"
    return [(f"{title}, a to e against the fastest peer, {peer}", figure)]


PARTS = sf1, changing, steady, everyday, tpch, tpcds, start, sf10, changing10, steady10, tpch10
