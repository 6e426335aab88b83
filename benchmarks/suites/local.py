"""The parts that each measure one feature, in a lake on a local disk."""

import statistics
from argparse import Namespace
from pathlib import Path

from cases import builds, changes, many_files
from cases import upserts as upsert_case
from cases.advice import DesignComparison
from cases.constraints import time_writes
from cases.formats import time_csv_loads
from cases.skipping import SkippingCase
from cases.views import PricingView, refresh_times, unmatched_times
from harness import data
from harness.report import (
    Figures,
    format_peak_memory,
    format_speedup,
    format_speedup_and_times,
    print_table,
)
from harness.tables import lineitem_table, orders_table
from harness.timing import time_classes
from harness.workload import RUNS
from systems.chdb import Chdb
from systems.deltalake import Delta, DeltaSourceOrder, DeltaZOrder
from systems.duckdb import DuckDbTable, HandPickedFiles
from systems.skipstone import Skipstone, SkipstoneExternal


def floor(arguments: Namespace, work: Path) -> Figures:
    """The classes a to d against DuckDB on hand-picked files, and an index build's memory."""
    figures = []
    for scale, runs in RUNS.items():
        lake = Skipstone(lineitem_table(data.lineitem(arguments.data, scale)), work / str(scale))
        ours, hand_picked = time_classes([lake, HandPickedFiles(lake)], scale, runs).values()
        figure = f"{ours['mean'] / hand_picked['mean']:.2f}x its time"
        figures.append((f"SF{scale}, a to d against {HandPickedFiles.name}", figure))
    index = "CREATE INDEX within_limit ON lineitem (l_partkey)"
    build = format_peak_memory(*builds.peak_memory(work / "10", "2GB", index))
    return [*figures, ("SF10, index build with `memory_limit='2GB'`", build)]


def build(arguments: Namespace, work: Path) -> Figures:
    """A load and an index build, against DuckDB's COPY."""
    seconds = builds.time_builds(data.lineitem(arguments.data, 1), work / "builds")
    return [
        (
            f"SF1, {ours} against DuckDB's {theirs}",
            f"{seconds[ours] / seconds[theirs]:.2f}x its time "
            f"({seconds[ours]:.2f} s and {seconds[theirs]:.2f} s)",
        )
        for ours, theirs in (("load", "plain COPY"), ("index", "sorted COPY"))
    ]


def files(arguments: Namespace, work: Path) -> Figures:
    """A lookup among 100,000 files, against one among 100."""
    few, many = many_files.time_lookups(work).values()
    figure = f"{many / few:.2f}x its time ({many:.2f} ms and {few:.2f} ms)"
    return [("a lookup among 100,000 files, against one among 100", figure)]


def commits(arguments: Namespace, work: Path) -> Figures:
    """One-row inserts against deltalake's, and the time to connect after many of them."""
    ours, theirs = changes.inserts_per_second(work)
    few, many = changes.connect_times(work, (100, 100_000))
    return [
        (
            "durable one-row inserts, against deltalake",
            f"{ours / theirs:.1f}x as many ({ours:,.0f} and {theirs:,.0f} a second)",
        ),
        (
            "connect and a lookup after 100,000 commits, against after 100",
            f"{many / few:.2f}x its time ({many:.1f} ms and {few:.1f} ms)",
        ),
    ]


def updates(arguments: Namespace, work: Path) -> Figures:
    """Reads after 1% of the rows were updated, and one-row changes against deltalake's."""
    source = data.lineitem(arguments.data, 1)
    lake = Skipstone(lineitem_table(source), work / "lake")
    updated = changes.UpdatedClone(lake.table, work / "lake")
    clean, changed = time_classes([lake, updated], 1, RUNS[1]).values()
    ratios = ", ".join(f"{name} {changed[name] / clean[name]:.2f}x" for name in clean)
    figures = [
        ("SF1, classes after 1% of the rows were updated, against before", ratios),
        ("SF1, data files that `CLONE` writes", str(updated.files_of_clone)),
    ]
    conditions = changes.one_row_conditions(source, 2 * RUNS[1])
    small = changes.one_row_changes(lake, conditions)
    delta = changes.delta_one_row_changes(source, work / "delta", conditions[:20])
    source = data.lineitem(arguments.data, 10)
    conditions = changes.one_row_conditions(source, 2 * RUNS[1])
    large = changes.one_row_changes(Skipstone(lineitem_table(source), work / "large"), conditions)
    for verb, (ms, size) in small.items():
        speedup = f"{delta[verb] / ms:.0f}x faster ({ms:.1f} ms and {delta[verb]:,.0f} ms)"
        scaled = f"{large[verb][0] / ms:.2f}x its time ({large[verb][0]:.1f} ms)"
        figures += [
            (f"SF1, one-row `{verb}` against deltalake", f"{speedup}; writes {size / 1000:.0f} kB"),
            (f"SF10, one-row `{verb}` against SF1", scaled),
        ]
    return figures


def upserts(arguments: Namespace, work: Path) -> Figures:
    """Upserts into `orders` and the reads after them, against three peers."""
    source = data.orders(arguments.data, 1)
    adapters = Skipstone, Delta, DuckDbTable, Chdb
    systems = [adapter(orders_table(source), work / adapter.__name__) for adapter in adapters]
    workload = upsert_case.OrdersWorkload(source)
    writes, reads = (
        upsert_case.upsert_times(systems, workload),
        upsert_case.read_times(systems, workload),
    )
    rows = [
        (name, f"{writes[name]:.1f}", *(f"{ms:.2f}" for ms in reads[name].values()))
        for name in writes
    ]
    print_table(("SF1 orders, ms", "upsert", *upsert_case.READS, "mean of reads"), rows)
    ours, *peers = writes
    figures = [
        (
            f"SF1, upserts and the reads after them, against {peer}",
            f"{format_speedup(writes[ours], writes[peer])}; "
            f"{format_speedup(reads[ours]['mean'], reads[peer]['mean'])}",
        )
        for peer in peers
    ]
    source = data.orders(arguments.data, 10)
    large = upsert_case.upsert_times(
        [Skipstone(orders_table(source), work / "large")], upsert_case.OrdersWorkload(source)
    )
    scaled = f"{large[ours] / writes[ours]:.2f}x its time ({large[ours]:.1f} ms)"
    return [*figures, ("SF10, upserts against SF1", scaled)]


def constraints(arguments: Namespace, work: Path) -> Figures:
    """A bulk load and one-row inserts under a UNIQUE and a FOREIGN KEY, against DuckDB's."""
    return [
        (
            f"{rows:,} rows, {name} against DuckDB's",
            f"{ours / theirs:.2f}x its time ({ours:,.1f} ms and {theirs:,.1f} ms)",
        )
        for rows in (1_000_000, 10_000_000)
        for name, (ours, theirs) in zip(
            ("a bulk load", "a one-row insert"), time_writes(rows, work / str(rows)), strict=True
        )
    ]


def stream(arguments: Namespace, work: Path) -> Figures:
    """A long run of upserts and reads, and then upserts from several processes at once."""
    source = data.orders(arguments.data, 1)
    lake = Skipstone(orders_table(source), work / "lake")
    times, runs, amplifications = upsert_case.time_long_run(
        lake, upsert_case.OrdersWorkload(source)
    )
    windows = times.reshape(-1, upsert_case.WINDOW_BATCHES, 2).mean(axis=1)
    starts = range(1, upsert_case.LONG_RUN_BATCHES, upsert_case.WINDOW_BATCHES)
    rows = [
        (name, *(f"{ms:.0f}" for ms in windows[:, i])) for i, name in enumerate(("upsert", "reads"))
    ]
    print_table(("mean ms, from batch", *map(str, starts)), rows)
    write, reads = windows[-1] / windows[0]
    overall = windows[-1].sum() / windows[0].sum()
    errors, rate = upsert_case.contended_upserts(work / "lake", source)
    return [
        (
            "500 upserts with reads between them, the last 50 against the first 50",
            f"{overall:.2f}x their time (upserts {write:.2f}x, reads {reads:.2f}x)",
        ),
        (
            "the same: most runs of a layout; write amplification",
            f"{runs}; {statistics.mean(amplifications):.1f} in each of the three layouts",
        ),
        ("4 processes that upsert the same keys", f"{errors} errors; {rate:.0f} batches a second"),
    ]


def keyload(arguments: Namespace, work: Path) -> Figures:
    """The memory of loading unsorted rows into a table with a primary key."""
    figure = format_peak_memory(*upsert_case.keyed_load(data.lineitem(arguments.data, 10), work))
    return [("a keyed load of 60 million unsorted rows with `memory_limit='2GB'`", figure)]


def skipping(arguments: Namespace, work: Path) -> Figures:
    """Skipping by summaries, by join keys and for a top-k, and the sizes of the summaries."""
    case = SkippingCase(data.lineitem(arguments.data, 10), data.part(arguments.data, 10), work)
    [(rows,)] = case.db.sql("SELECT count(*) FROM lineitem").fetchall()
    figures = [
        (
            f"SF10, {name}, against DuckDB over Parquet",
            f"{format_speedup(*ms)} ({ms[0]:.0f} ms and {ms[1]:,.0f} ms)",
        )
        for name, ms in case.against_duckdb().items()
    ]
    figures += [
        (
            f"SF10, {name} that nothing helps, against no attempt",
            f"{ours / plain:.2f}x its time ({ours:,.0f} ms)",
        )
        for name, (ours, plain) in case.against_no_indexes(work).items()
    ]
    return figures + [
        (
            f"SF10, the {kind} index",
            f"{case.index_bytes(kind) / rows:.2f} bytes a row; "
            f"built in {case.build_seconds[kind]:.0f} s",
        )
        for kind in ("bloom", "ngram")
    ]


def views(arguments: Namespace, work: Path) -> Figures:
    """Q1 through a materialized view, the view's refresh, and what views cost other queries."""
    source = data.lineitem(arguments.data, 1)
    pricing = PricingView(source, work / "keyed")
    figures = [
        (
            "SF1, Q1 through a view, against DuckDB over Parquet",
            format_speedup_and_times(*pricing.fresh_times()),
        )
    ]
    for how, is_write_only in (("", False), (", under `write_only`", True)):
        upsert, first, second, theirs = pricing.times_after_upserts(is_write_only)
        figure = f"{format_speedup_and_times(first, theirs)}; "
        figure += f"the next takes {second:.1f} ms, the upsert {upsert:.0f} ms"
        figures.append((f"the first Q1 after 10,000 upserts{how}", figure))
    figures += [
        (
            f"SF1, {name} that matches none of 50 views",
            f"{ours / plain:.2f}x its time ({ours:.2f} ms)",
        )
        for name, (ours, plain) in unmatched_times(source, work).items()
    ]
    refresh = refresh_times(data.lineitem(arguments.data, 10), work / "large")
    return [
        *figures,
        (
            "SF10, a refresh after 0.1% new rows, against a full one",
            format_speedup_and_times(*refresh),
        ),
    ]


def advice(arguments: Namespace, work: Path) -> Figures:
    """The advisor's design, against no design and one made by hand."""
    designs = DesignComparison(data.lineitem(arguments.data, 1), work)
    rows = [(name, *(f"{ms:.2f}" for ms in each.values())) for name, each in designs.times.items()]
    print_table(("SF1 design, ms", *designs.times["none"]), rows)
    header = "advised", "serves", "kB expected", "kB measured", "gain expected", "gain measured"
    print_table(header, designs.estimates())
    none, advised, by_hand = (each["mean"] for each in designs.times.values())
    figure = (
        f"{format_speedup(advised, none)} than no design; {advised / by_hand:.2f}x the time by hand"
    )
    return [
        ("SF1, classes b to d and Q1 after `ADVISE BUDGET '4x' APPLY`", figure),
        ("the same: `ADVISE` alone", f"{designs.advise_seconds:.1f} s"),
    ]


def formats(arguments: Namespace, work: Path) -> Figures:
    """A load from CSV against DuckDB's, and an indexed external table against deltalake."""
    source = data.lineitem(arguments.data, 1)
    ours, theirs = time_csv_loads(source, work)
    load = f"{ours / theirs:.2f}x its time ({ours:.1f} s and {theirs:.1f} s)"
    table = lineitem_table(source)
    peers = [
        DeltaSourceOrder(table, work / "delta", is_tuned=True),
        DeltaZOrder(table, work / "z", is_tuned=True),
    ]
    external = SkipstoneExternal(lineitem_table(work / "delta"), work / "lake")
    times = time_classes([external, *peers], 1, RUNS[1])
    for each in times.values():
        del each["a"]
        each["mean"] = statistics.geometric_mean(each[name] for name in "bcd")
    rows = [(name, *(f"{ms:.2f}" for ms in each.values())) for name, each in times.items()]
    print_table(("SF1 in Delta, ms", *"bcd", "mean"), rows)
    mean = times[external.name]["mean"]
    title = "SF1, classes b to d on an external Delta table, against"
    return [
        ("SF1, a load from CSV, against DuckDB's with whole-file typing", load),
        *(
            (f"{title} {each.name}", format_speedup(mean, times[each.name]["mean"]))
            for each in peers
        ),
    ]


PARTS = (
    floor,
    build,
    files,
    commits,
    updates,
    upserts,
    constraints,
    stream,
    keyload,
    skipping,
    views,
    advice,
    formats,
)
