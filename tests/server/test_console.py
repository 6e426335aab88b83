"""The web console works in headless Chromium, and refuses requests from other sites."""

import csv
import io
import os
import re
import shutil
from contextlib import closing

import pyarrow.parquet as pq
import pytest
import requests
from playwright.sync_api import expect, sync_playwright
from server_process import PASSWORD, Account, Server

from skipstone.catalog.admin import tuning
from skipstone.model.schema.tuning import TuningEvent

MARKUP = "<img src=x onerror=alert(1)>"
ORDERS = f"""
    CREATE TABLE orders WITH (file_rows = 20000) AS
    SELECT i AS id, hash(i) % 5000 AS customer, md5(i::TEXT) AS "{MARKUP}" FROM range(400000) r(i)
"""
# Chromium would otherwise look up its maker's hosts.
QUIET = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--disable-quic"]


class Browser(requests.Session):
    """An HTTP session that is logged in to the console. `secret` is that of the last page."""

    def __init__(self, account, user="boss"):
        super().__init__()
        self.url, self.verify, self.trust_env = account.server.console, account.server.ca, False
        self.open("/")
        self.open("/login", login=f"{account.name}/{user}", password=PASSWORD).raise_for_status()

    def open(self, path, headers=None, **form):
        data = {"secret": getattr(self, "secret", "")} | form
        response = self.request(
            "POST" if form else "GET", self.url + path, data=form and data, headers=headers
        )
        if found := re.search(r'name="secret" (?:content|value)="(\w+)"', response.text):
            self.secret = found[1]
        return response


@pytest.fixture
def page():
    program = os.environ.get("SKIPSTONE_CHROMIUM") or shutil.which("chromium")
    if program is None:
        assert "CI" not in os.environ, "Chromium is not installed"
        pytest.skip("Chromium is not installed")
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=program, args=QUIET) as browser,
    ):
        expect.set_options(30_000)
        yield browser.new_page(ignore_https_errors=True)


def test_logging_in_running_a_query_and_applying_a_proposal(account, page):
    def run(sql):
        page.get_by_label("SQL").fill(sql)
        page.get_by_role("button", name="Run").click()

    problems, console = [], account.server.console
    page.on("pageerror", problems.append)
    page.on("dialog", problems.append)
    page.on("request", lambda each: each.url.startswith(console) or problems.append(each.url))
    account.owner.sql(f'{ORDERS}; CREATE WAREHOUSE "{MARKUP}"')
    page.goto(console)
    page.get_by_label("Login").fill(f"{account.name}/boss")
    page.get_by_label("Password").fill(PASSWORD)
    page.get_by_role("button", name="Log in").click()

    lookup = "SELECT * FROM orders WHERE customer = 42 ORDER BY id"
    expected = account.owner.sql(lookup).fetchall()
    run(lookup)
    expect(page.locator(".grid tbody tr")).to_have_count(len(expected))
    expect(page.locator(".grid td").first).to_have_text(str(expected[0][0]))
    expect(page.locator(".strip.chosen")).to_contain_text(re.compile(r"(\d+) of \1 files"))
    expect(page.locator("#schemas")).to_contain_text(MARKUP)
    run("SELECT max(hash(range)) FROM range(10_000_000_000_000)")
    for _ in range(100):  # a click may overtake the statement
        if not page.get_by_role("alert").count():
            page.locator("#stop").dispatch_event("click")
            page.wait_for_timeout(100)
    expect(page.get_by_role("alert")).to_contain_text("cancelled")

    page.get_by_role("link", name="Layouts").click()
    page.get_by_label("Up").select_option(label=MARKUP)
    expect(page.locator(".axis.up b")).to_have_text(MARKUP)
    expect(page.locator(".map rect")).to_have_count(
        len(account.owner.sql("SHOW FILES FROM orders").fetchall())
    )
    page.get_by_role("button", name="Apply").first.click()
    expect(page.locator("#layouts")).to_contain_text("sorted on customer")
    [index] = account.owner.sql("SHOW INDEX ON orders").fetchall()

    page.get_by_role("link", name="Worksheet").click()
    run(lookup)
    expect(page.locator(".strip.chosen")).to_contain_text(index[0])
    expect(page.locator(".strip.chosen .touched")).to_have_count(1)
    expect(page.locator(".strip.lost")).to_contain_text("orders")
    page.get_by_role("link", name="Warehouses and usage").click()
    expect(page.locator("main")).to_contain_text(MARKUP)
    page.get_by_role("button", name="Log out").click()
    page.goto(f"{console}/tables/")
    expect(page.get_by_label("Password")).to_be_visible()
    assert problems == []


def test_data_and_names_stay_text(account):
    texts = ["=1+1", "+1", "-1", "@A1", "\t=1", " =1", "\r=1", MARKUP, 'a"b,\n=c']
    account.owner.write("=t", [{"=name": text, "n": -1} for text in texts])
    account.owner.sql(f'ALTER TABLE "=t" RENAME TO "{MARKUP}"')
    with Browser(account) as browser:
        result = browser.open("/run", sql=f'FROM "{MARKUP}"').text
        table = re.search(r"/tables/\w+", listing := browser.open("/tables/").text)[0]
        pages = [result, listing, browser.open("/run", sql=f"FROM {MARKUP}").text]
        pages += (browser.open(path).text for path in ("/schemas", table, f"{table}/map"))
        assert all("&lt;img" in each and MARKUP not in each for each in pages)
        link = re.search(r"/download/\w+", browser.open("/run", sql=f'FROM "{MARKUP}"').text)[0]
        cells = list(
            csv.reader(io.StringIO(browser.open(f"{link}.csv").content.decode("utf-8-sig"), ""))
        )
        assert cells == [
            ["'=name", "n"],
            *([("'" if at < 7 else "") + t, "-1"] for at, t in enumerate(texts)),
        ]
        exact = pq.read_table(io.BytesIO(browser.open(f"{link}.parquet").content))
        assert exact["=name"].to_pylist() == texts


def test_every_type_can_be_shown_and_mapped(account):
    account.owner.sql("CREATE TABLE t AS FROM test_all_types()")
    with Browser(account) as browser:
        link = re.search(r"/download/\w+", browser.open("/run", sql="FROM t").text)[0]
        assert pq.read_metadata(io.BytesIO(browser.open(f"{link}.parquet").content)).num_rows == 3
        assert browser.open(f"{link}.csv").ok
        table = re.search(r"/tables/\w+", browser.open("/tables/").text)[0]
        for column in set(re.findall(r'value="(\d+)"', browser.open(f"{table}/map").text)):
            assert "<rect" in browser.open(f"{table}/map?x={column}").text, column


def test_other_sites_can_neither_write_nor_log_in(account):
    with Browser(account) as browser:
        [cookie] = browser.cookies
        assert cookie.secure and cookie.has_nonstandard_attr("HttpOnly")
        assert "default-src 'self'" in browser.open("/").headers["Content-Security-Policy"]
        login = {"login": f"{account.name}/boss", "password": PASSWORD}
        for path, form in (
            ("/run", {"sql": "CREATE TABLE t (i INT)"}),
            ("/login", login),
            ("/logout", {"a": ""}),
        ):
            secret = browser.secret
            for headers, given in (
                ({}, ""),
                ({"Origin": "https://127.0.0.1:1"}, secret),
                ({"Origin": "null"}, secret),
                ({"Sec-Fetch-Site": "same-site"}, secret),
            ):
                assert browser.open(path, headers, **form, secret=given).status_code == 403
        assert browser.open("/run?sql=SELECT+1").status_code == 405
    assert account.owner.version == 0


def test_the_pages_keep_to_the_grants(server):
    with closing(Account(server, "ann")) as account, closing(Account(server)) as other:
        account.owner.sql(
            "CREATE TABLE vault AS SELECT 'swordfish' AS s; CREATE TABLE open (i INT)"
        )
        account.owner.sql("GRANT INSERT ON vault TO ann; GRANT SELECT ON open TO ann")
        with Browser(account) as boss, Browser(account, "ann") as ann, Browser(other) as foreigner:
            open_, vault = re.findall(r"/tables/\w+", boss.open("/tables/").text)
            link = re.search(r"/download/\w+", boss.open("/run", sql="FROM vault").text)[0]
            assert "swordfish" in boss.open(f"{vault}/map").text
            for browser in (ann, foreigner):
                for path in (vault, f"{vault}/map", f"{vault}/advice", f"{link}.csv"):
                    assert not browser.open(path).ok
                assert not browser.open(f"{open_}/apply", statement="CREATE INDEX i ON open (i)").ok
                assert "vault" not in browser.open("/tables/").text
            assert all(ann.open(path).ok for path in (open_, f"{open_}/advice", "/warehouses/"))


def test_only_an_admin_sees_what_tuning_did(server):
    with closing(Account(server, "ann")) as account:
        account.owner.sql("ALTER LAKE SET (auto_index = '3x')")
        event = TuningEvent(1, "reject", f"CREATE INDEX {MARKUP}", 5, 2.0, None, "it is slower")
        tuning.save(account.owner._backend.connection_state.lake.catalog.database, None, event)
        with Browser(account) as boss, Browser(account, "ann") as ann:
            shown = boss.open("/tuning/").text
            assert "within 3x" in shown and "it is slower" in shown and MARKUP not in shown
            assert "Only the role admin" in ann.open("/tuning/").text


def test_results_and_errors_show_an_open_transaction(server):
    with closing(Account(server)) as account, Browser(account) as boss:
        steps = [("SELEC", False), ("BEGIN", True), ("SELEC", True), ("ROLLBACK", False)]
        for sql, is_open in steps:
            assert ("A transaction is open" in boss.open("/run", sql=sql).text) == is_open


def test_the_map_has_no_deleted_value(server):
    with closing(Account(server, "ann")) as account, Browser(account, "ann") as ann:
        account.owner.sql("CREATE TABLE t AS FROM (VALUES ('apple'), ('swordfish')) v(s)")
        ann.open("/run", sql="BEGIN")
        account.owner.sql("DELETE FROM t WHERE s > 'b'; GRANT SELECT ON t TO ann")
        [table] = re.findall(r"/tables/\w+", ann.open("/tables/").text)
        assert "swordfish" not in ann.open(f"{table}/map").text
        ann.open("/run", sql="ROLLBACK")
        assert "swordfish" not in ann.open(f"{table}/map").text
        account.owner.sql("OPTIMIZE")
        assert "apple" in ann.open(f"{table}/map").text


@pytest.mark.thorough
def test_without_tls_it_answers_to_no_other_name(lake):
    with closing(Server(lake)) as server, requests.Session() as browser:
        browser.trust_env = False
        assert browser.get(f"{server.console}/login").ok
        assert (
            browser.get(f"{server.console}/login", headers={"Host": "a.invalid"}).status_code == 403
        )
