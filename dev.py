"""Sets up .venv, then runs the demo, the tests, the linters or the benchmark.

python3 dev.py demo | test | lint | bench [arguments for that program]
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
BIN = VENV / ("Scripts" if os.name == "nt" else "bin")

# For each task: the extras that it needs, and its commands.
TASKS = {
    "demo": ("", [["skipstone", "demo"]]),
    "test": ("[test]", [["pytest", "-q", "-n", "auto"]]),
    "lint": (
        "[lint]",
        [["ruff", "check"], ["ruff", "format", "--check"], ["mypy"], ["lint-imports"]],
    ),
    "bench": ("[bench]", [["python", "benchmarks/run.py"]]),
}


def run(program: str, *arguments: str) -> None:
    if status := subprocess.call([BIN / program, *arguments], cwd=ROOT):
        sys.exit(status)


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1] not in TASKS:
        sys.exit(__doc__)
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("Skipstone needs Python 3.11 or later.")
    extras, commands = TASKS[sys.argv[1]]
    print("Installing into .venv ...", file=sys.stderr, flush=True)
    if not any(BIN.glob("pip*")):
        venv.create(VENV, with_pip=True)
    run("python", "-m", "pip", "install", "--quiet", "--editable", f".{extras}")
    # As pip does for an ordinary install. Each of the tests' many processes might do it again.
    run("python", "-m", "compileall", "-q", "src")
    for command in commands:
        run(*command, *sys.argv[2:])


if __name__ == "__main__":
    main()
