"""The parts that need other processes: S3 and encryption, warehouses, and the server.

Each imports its case only when it runs, so that the other parts do not need those servers'
libraries.
"""

from argparse import Namespace
from pathlib import Path

from harness import data
from harness.report import Figures, format_speedup_and_times, print_table
from harness.tables import lineitem_table
from harness.workload import CLASSES, RUNS
from systems.skipstone import Skipstone

_CROWD_SECONDS = 300


def remote(arguments: Namespace, work: Path) -> Figures:
    """Queries of a lake in S3 against a local one, with and without encryption."""
    from cases.s3 import LOCAL, LOCAL_ENCRYPTED, S3, S3_ENCRYPTED, StorageComparison

    with StorageComparison(arguments.data, work) as lakes:
        times, requests = lakes.warm_times(arguments.tpch)
        cold = {lake.name: lakes.cold_lookups(lake) for lake in lakes.all[2:]}
    rows = [(name, *(f"{ms:,.2f}" for ms in each.values())) for name, each in times.items()]
    print_table(("SF1, warm, ms", *times[LOCAL]), rows)
    figures = [
        (
            f"SF1, class b with an empty cache, {name}",
            f"{chain} requests in sequence and {size / 1e6:.2f} MB at most; {ms:.0f} ms",
        )
        for name, (chain, size, ms) in cold.items()
    ]
    for ours, theirs in ((S3, LOCAL), (LOCAL_ENCRYPTED, LOCAL), (S3_ENCRYPTED, S3)):
        ratios = (f"{name} {ms / times[theirs][name]:.2f}x" for name, ms in times[ours].items())
        figures.append((f"SF1, warm: {ours}, against {theirs}", ", ".join(ratios)))
    return [*figures, ("the same: requests to S3", str(requests))]


def warehouses(arguments: Namespace, work: Path) -> Figures:
    """TPC-H on workers against one process, and the model of larger warehouses."""
    from cases.warehouses import MODELLED_WORKERS, WarehouseTpch, cache_hits, modelled_seconds

    if arguments.tpch is None:
        return [("warehouses", "not measured without --tpch")]
    tpch = WarehouseTpch(arguments.data, arguments.tpch, work)
    with tpch.db:
        in_process, one, two = zip(*map(tpch.times, tpch.queries), strict=True)
        runs = [(tpch.profile(q, "xsmall"), tpch.profile(q, "small")) for q in tpch.queries]
        local_build, build = tpch.index_times()
        stealing, waiting = tpch.slow_worker_times()
    second, grown, files = cache_hits(arguments.data, tpch.queries[0], work)
    rows = [
        (
            f"{name} at SF{10 * scale}",
            *(
                f"{sum(modelled_seconds(runs, tpch.files, n, scale)[:count]):,.1f}"
                for n in MODELLED_WORKERS
            ),
        )
        for scale in (1, 100)
        for name, count in (("Q1", 1), ("all 22", 22))
    ]
    print_table(("modelled seconds, by workers", *map(str, MODELLED_WORKERS)), rows)
    few = sum(run.received < 0.05 * run.scanned for _, run in runs)
    return [
        *(
            (
                f"SF10, Q{n} on 2 workers against 1",
                format_speedup_and_times(1000 * two[n - 1], 1000 * one[n - 1]),
            )
            for n in (1, 6)
        ),
        (
            "SF10, TPC-H on 2 workers against one process with 2 threads",
            f"{sum(two) / sum(in_process):.2f}x its time "
            f"({sum(two):.1f} s and {sum(in_process):.1f} s)",
        ),
        ("the same: queries whose coordinator gets under 5% of the bytes scanned", f"{few} of 22"),
        (
            "SF10, a sorted copy of `orders` on 2 workers against that process",
            f"{build / local_build:.2f}x its time ({build:.1f} s and {local_build:.1f} s)",
        ),
        (
            "SF10, Q1 with one of 4 workers slowed tenfold, stealing against not",
            format_speedup_and_times(1000 * stealing, 1000 * waiting),
        ),
        (
            "cache hits of a second run on 4 workers; just after growing to 8",
            f"{second:.0%}; {grown:.0%} (of {files} files)",
        ),
    ]


def endpoint(arguments: Namespace, work: Path) -> Figures:
    """Lookups through a server against the lake in this process, and streams of large results."""
    from cases import server

    lake = Skipstone(lineitem_table(data.lineitem(arguments.data, 1)), work / "lake")
    times = server.time_lookups(lake, work / "lake", RUNS[1])
    rows = [(name, *(f"{ms:.2f}" for ms in each.values())) for name, each in times.items()]
    print_table(("SF1 through a server, ms", *CLASSES, "mean"), rows)
    local, figures = times.pop(lake.name), []
    for name, each in times.items():
        ratios = ", ".join(f"{key} {each[key] / local[key]:.2f}x" for key in each)
        figures.append((f"{name}, against the lake in the process", ratios))
    for size, seconds, peak in (server.stream(work / "lake", copies) for copies in (1, 4)):
        figure = f"{peak / 1e9:.2f} GB resident at most, in {seconds:.1f} s"
        figures.append((f"the server, while it streams {size / 1e9:.1f} GB", figure))
    return figures


def crowd(arguments: Namespace, work: Path) -> Figures:
    """32 clients of one server for five minutes, for part of that time beside a runaway query."""
    from cases import server

    found = server.crowd(work / "lake", _CROWD_SECONDS)
    (alone, beside), (slow_alone, slow_beside) = found.medians, found.tails
    return [
        (
            "32 clients for 5 minutes: requests; errors",
            f"{found.requests:,}; {len(found.errors)} {' '.join(set(found.errors[:3]))}",
        ),
        (
            "the server's memory in each minute, MB",
            ", ".join(f"{each / 1e6:.0f}" for each in found.memory),
        ),
        (
            "their requests beside a runaway, against without",
            f"median {beside / alone:.2f}x ({beside:.0f} ms and {alone:.0f} ms); "
            f"99th percentile {slow_beside:.0f} ms and {slow_alone:.0f} ms",
        ),
    ]


def postgres(arguments: Namespace, work: Path) -> Figures:
    """PostgreSQL's protocol against PostgreSQL itself: lookups, a mix with totals, and COPY."""
    from cases import pg_protocol as case

    with case.systems(work) as systems:
        rates = {"key lookups": case.rates(systems, 0), "nine to one total": case.rates(systems, 1)}
        ours, theirs = case.copy_seconds(systems, work / "copied.txt").values()
    figures = []
    for name, each in rates.items():
        (first, ours_warm), (_, theirs_warm) = each.values()
        figure = (
            f"{ours_warm / theirs_warm:.2f}x its rate ({ours_warm:,.0f} and {theirs_warm:,.0f} "
        )
        figure += f"a second); {first:,.0f} in the first {case.SECONDS} s"
        figures.append((f"{name}, from {case.CLIENTS} clients", figure))
    copied = f"{ours / theirs:.2f}x its time ({ours:.2f} s and {theirs:.2f} s)"
    return [*figures, ("a million rows through COPY TO STDOUT", copied)]


PARTS = remote, warehouses, endpoint, postgres, crowd
