"""The manual's examples run, its links and paths resolve, and the stored format is as described.

A page's `python` examples run in order, and its `text` blocks must be among their output. Its `py`
examples need a server, so the page's own test runs them.
"""

import os
import re
import shlex
import shutil
import subprocess
from contextlib import closing
from pathlib import Path

import pytest
from server_process import Server

import skipstone

ROOT = Path(__file__).parents[2]
SOURCE = ROOT / "src" / "skipstone"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
NAMED = {page.name: page for page in PAGES}


def examples(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def run_python_examples(page):
    """Run the page's examples in one namespace, and return that."""
    names = {}
    for example in examples(page, "python"):
        exec(compile(example, page.name, "exec"), names)
    return names


def replaced(program, old, new):
    """Fails if `old` is absent, so that an example never runs against the address that it shows."""
    assert old in program
    return program.replace(old, new)


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if examples(page, "python") and page.name != "how-to.md"],
    ids=lambda page: page.name,
)
def test_python_examples(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    run_python_examples(page)["db"].close()
    printed = without_figures(capsys.readouterr().out)
    for output in examples(page, "text"):
        assert without_figures(output) in printed


def without_figures(text):
    return re.sub(r"[0-9][0-9.,]*", "#", text)


@pytest.mark.plain_folder
def test_how_to_recipes(s3_lake, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = NAMED["how-to.md"]
    [commands], [move, log_in] = examples(page, "sh"), examples(page, "py")
    names = run_python_examples(page) | {"s3_lake": s3_lake}
    with names["db"] as db:
        in_s3 = 'skipstone.connect("s3://bucket/lake", catalog="postgresql://db.example.com/lakes")'
        exec(replaced(move, in_s3, "s3_lake.connect()"), names)
        db.sql(shlex.split(commands)[3])
    with closing(Server(tmp_path / "lake")) as server:
        exec(replaced(log_in, "grpc://127.0.0.1:8815", server.url), names)


def test_sql_examples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with skipstone.connect("lake") as db:
        for example in examples(NAMED["sql.md"], "sql"):
            db.sql(example)
        assert db.sql("SELECT count(*) FROM shop.sales").fetchall() == [(4,)]


def test_examples_of_schemas(db):
    for example in examples(NAMED["schemas.md"], "sql"):
        db.sql(example)
    assert db.sql("SELECT team, domain FROM members").fetchall() == [(1, "example.com")]


def test_examples_of_skipping_and_hive(db, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for page in ("skipping.md", "hive.md"):
        for example in examples(NAMED[page], "sql"):
            db.sql(example)
    assert db.sql("SELECT id FROM web.web__hits_by_id__ ORDER BY id").fetchall() == [(3,), (4,)]


def test_examples_of_views_and_advice(db):
    for page in ("views.md", "advisor.md"):
        for example in examples(NAMED[page], "sql"):
            db.sql(example)
    query = "SELECT month(placed), avg(amount) FROM orders WHERE placed >= '2025-02-01' GROUP BY 1"
    assert db.sql(query).scans[0].source == "daily"


def test_a_bloom_is_stored_as_described(db, lake):
    """Its hashes are stored, so a change to them would lose rows of existing lakes."""
    golden, top = 0x9E3779B97F4A7C15, 2**64

    def mix(n):
        n = (n % top ^ n % top >> 30) * 0xBF58476D1CE4E5B9 % top
        n = (n ^ n >> 27) * 0x94D049BB133111EB % top
        return n ^ n >> 31

    db.sql("CREATE TABLE t AS SELECT -5 k, 'ten bytes!' s; CREATE INDEX i ON t USING bloom (k, s)")
    words = (int.from_bytes(part, "little") for part in (b"ten byte", b"s!"))
    text = mix(10 + sum(mix(word + mix(j + golden)) for j, word in enumerate(words)))
    bits = {mix(mix(-5 + golden) * golden + text + i * golden) % 16 for i in range(1, 10)}
    [path] = lake.glob("data/*/summary.bin")
    assert (
        path.read_bytes()[:6] == sum(1 << bit for bit in bits).to_bytes(2, "little") + b"\2\0\0\0"
    )


def test_examples_of_changes(db):
    for example in examples(NAMED["changes.md"], "sql"):
        db.sql(example)
    assert db.sql("FROM goods ORDER BY ALL").fetchall() == [("jam", 5), ("rye", 9), ("tea", 4)]


def test_examples_of_keys_and_compaction(db):
    for page in ("keys.md", "compaction.md"):
        for example in examples(NAMED[page], "sql"):
            db.sql(example)
    assert db.sql("FROM stock WHERE shop = 1 ORDER BY item").fetchall() == [
        (1, "jam", 5, None),
        (1, "tea", 7, "green"),
    ]
    assert db.sql("SELECT day(seen), hits, first_by FROM visits").fetchall() == [(2, 7, "app")]
    assert db.sql("SHOW PARTITIONS trips").fetchone() == ("city=Lima/started_month=2024-06",)


def test_examples_of_accounts(db):
    for example in examples(NAMED["accounts.md"], "sql"):
        db.sql(example)
    assert [row[2] for row in db.sql("SHOW GRANTS TO intern")] == ["SELECT", "ROLE"]


def test_examples_of_the_server(db, lake):
    [commands], programs = (examples(NAMED["server.md"], each) for each in ("sh", "py"))
    db.sql(shlex.split(commands)[3])
    with closing(Server(lake)) as server:
        exec(replaced("".join(programs), "grpc://127.0.0.1:8815", server.url), {})
    assert db.sql("SELECT born FROM people").fetchall() == [(1815,)]


@pytest.mark.plain_folder
def test_examples_of_tools(db, lake, monkeypatch):
    monkeypatch.chdir(lake.parent)
    if not (shutil.which("psql") or os.environ.get("CI")):
        pytest.skip("psql is not installed")
    [commands], programs = (examples(NAMED["tools.md"], each) for each in ("sh", "py"))
    add_user, _, psql = commands.splitlines()
    db.sql(shlex.split(add_user)[3])
    with closing(Server(lake)) as server:
        port, environment = str(server.pg_login("me")["port"]), {"PGPASSWORD": "change this"}
        psql = shlex.split(replaced(psql, "5433", port))
        assert b"people" in subprocess.check_output(psql, env=os.environ | environment)
        exec(replaced("".join(programs), "5433", port), {})
    assert db.sql("SELECT born FROM people").fetchall() == [(1815,)]


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """Return the anchors of the page's headings, as GitHub spells them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """Return the file and the anchor of each link to a file of the repository."""
    targets = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in targets]


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links(page):
    for target, anchor in links(page):
        assert target.exists()
        assert not anchor or anchor in anchors(target), target


def source_paths(page):
    """Return the paths of modules and source folders that the page's prose and diagrams name."""
    tops = {path.name for path in SOURCE.iterdir()} | {"benchmarks", "docs", "src", "tests"}
    paths = re.findall(r"`([\w./-]+)`", prose(page))
    named = [p for p in paths if p.endswith(".py") or ("/" in p and p.split("/")[0] in tops)]
    diagrams = "".join(examples(page, "text") + examples(page, "sh"))
    return named + re.findall(r"(?<![\w./])\w+/[\w/]+\.py\b", diagrams)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_source_paths(page):
    bases = ROOT, SOURCE.parent, SOURCE
    missing = [p for p in source_paths(page) if not any((base / p).exists() for base in bases)]
    assert not missing
