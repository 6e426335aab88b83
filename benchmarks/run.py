"""The command that runs the benchmarks, and prints the tables of docs/operations/benchmarks.md.

`suites` has the parts that --only can name, `cases` the measurements behind them, `systems` an
adapter for each system, and `harness` the data, the queries and the timer.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

# Some cases use the tests' servers, and their way of comparing answers.
sys.path.append(str(Path(__file__).parents[1] / "tests/support"))

from harness.report import print_table
from suites import local, peers, remote


def main() -> None:
    groups = {
        "peers": peers.PARTS,
        "all": (*peers.PARTS, *local.PARTS, *remote.PARTS),
    }
    groups |= {part.__name__: (part,) for part in groups["all"]}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=groups, default=["all"], help="parts to run")
    parser.add_argument(
        "--data",
        type=Path,
        default=Path(__file__).with_name("data"),
        help="the folder for generated data and work files",
    )
    parser.add_argument("--chart", type=Path, help="draw the SF1 times to this file")
    parser.add_argument("--tpch", type=Path, help="a folder with TPC-H's q01.sql to q22.sql")
    parser.add_argument("--tpcds", type=Path, help="a folder with queries of TPC-DS, as q*.sql")
    arguments = parser.parse_args()
    arguments.data.mkdir(parents=True, exist_ok=True)
    figures = []
    for part in (part for name in arguments.only for part in groups[name]):
        with tempfile.TemporaryDirectory(dir=arguments.data) as work:
            os.environ["XDG_CACHE_HOME"] = work  # each part starts with an empty cache
            figures += part(arguments, Path(work))
    print_table(("measure", "Skipstone"), figures)


if __name__ == "__main__":
    main()
