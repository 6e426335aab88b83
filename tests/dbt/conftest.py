"""The fixtures of the dbt adapter's tests, on top of those of `dbt-tests-adapter`.

Each class of tests has one dbt project, and a lake of its own.
"""

import os

import pytest
import servers

import skipstone

servers.stay_on_loopback()
os.environ |= {"DO_NOT_TRACK": "1", "DBT_SEND_ANONYMOUS_USAGE_STATS": "false"}

pytest_plugins = ["dbt.tests.fixtures.project"]


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """Keep the tests from using the developer's own cache."""
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="class")
def lake(tmp_path_factory):
    return tmp_path_factory.mktemp("dbt") / "lake"


@pytest.fixture(scope="class")
def dbt_profile_target(lake):
    return {"type": "skipstone", "path": str(lake), "threads": 2}


@pytest.fixture(scope="class")
def db(project, lake):
    """A local connection to the project's lake, in the project's schema."""
    with skipstone.connect(lake) as connection:
        connection.sql(f"USE {project.test_schema}")
        yield connection


@pytest.fixture(scope="class")
def logs_dir(tmp_path_factory):
    """The folder of dbt's log, which the suites would put beside the tests."""
    with pytest.MonkeyPatch.context() as patch:
        folder = str(tmp_path_factory.mktemp("logs"))
        patch.setenv("DBT_LOG_PATH", folder)
        yield folder
