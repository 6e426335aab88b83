"""The time of a new process that imports Skipstone, connects and looks a row up."""

import os
import statistics
import subprocess
import sys
from pathlib import Path

from harness.timing import timed_run

_RUNS = 15
_LOOKUP = """
import sys
import skipstone
with skipstone.connect(sys.argv[1]) as db:
    assert db.sql("SELECT * FROM lineitem WHERE l_partkey = 4242").to_arrow_table()
"""
_LIBRARIES = """
import importlib.metadata as metadata
known = metadata.packages_distributions().keys() - {"skipstone"}
print(*(name for name in sorted(known) if name in sys.modules and not name.startswith("_")))
"""


def time_start(lake: Path) -> tuple[float, float, list[str]]:
    """Time such a process against one that only imports the third-party libraries that it uses.

    Returns the median milliseconds of each, and the names of the libraries.
    """
    libraries = _run_python(_LOOKUP + _LIBRARIES, lake).split()
    scripts = _LOOKUP, f"import {', '.join(libraries)}"
    times = [
        [timed_run(lambda s=s: _run_python(s, lake))[0] for s in scripts] for _ in range(_RUNS)
    ]
    ours, theirs = map(statistics.median, zip(*times, strict=True))
    return ours, theirs, libraries


def _run_python(script: str, lake: Path) -> str:
    """Run a script in a new process, with cached bytecode as after pip, and return its output."""
    cached = {"PYTHONPYCACHEPREFIX": str(lake.with_name("pyc")), "PYTHONDONTWRITEBYTECODE": ""}
    command = [sys.executable, "-c", script, lake]
    return subprocess.check_output(command, text=True, env=os.environ | cached)
