"""Sets up .venv, then runs the demo, the tests, the linters or the benchmark.

python3 dev.py demo | test | lint | bench | dbt [arguments for that program]

`dbt` runs the tests of the dbt adapter. They use .venv-dbt, since dbt holds protobuf back.
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
BIN = "Scripts" if os.name == "nt" else "bin"

# For each task: the extras that it needs, and its commands.
TASKS = {
    "demo": ("", [["skipstone", "demo"]]),
    "test": ("[test]", [["pytest", "-q", "-n", "auto"]]),
    "lint": (
        "[lint]",
        [["ruff", "check"], ["ruff", "format", "--check"], ["mypy"], ["lint-imports"]],
    ),
    "bench": ("[bench]", [["python", "benchmarks/run.py"]]),
    "dbt": ("[test-dbt]", [["pytest", "-q", "-n", "auto", "tests/dbt"]]),
}


def run(environment: Path, program: str, *arguments: str) -> None:
    if status := subprocess.call([environment / BIN / program, *arguments], cwd=ROOT):
        sys.exit(status)


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1] not in TASKS:
        sys.exit(__doc__)
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("Skipstone needs Python 3.11 or later.")
    extras, commands = TASKS[sys.argv[1]]
    environment = ROOT / (".venv-dbt" if sys.argv[1] == "dbt" else ".venv")
    print(f"Installing into {environment.name} ...", file=sys.stderr, flush=True)
    if not any((environment / BIN).glob("pip*")):
        venv.create(environment, with_pip=True)
    run(environment, "python", "-m", "pip", "install", "--quiet", "--editable", f".{extras}")
    # As pip does for an ordinary install. Each of the tests' many processes might do it again.
    run(environment, "python", "-m", "compileall", "-q", "src")
    for command in commands:
        run(environment, *command, *sys.argv[2:])


if __name__ == "__main__":
    main()
