"""SQLAlchemy's own tests of a dialect. They need a run of pytest to themselves."""

from sqlalchemy.testing.provision import temp_table_keyword_args
from sqlalchemy.testing.suite import *  # noqa: F403


@temp_table_keyword_args.for_db("skipstone")
def _temporary_table(config, engine):
    return {"prefixes": ["TEMPORARY"]}
