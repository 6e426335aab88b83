"""Programs that use SQLAlchemy work on a lake, in the process and through a server."""

import datetime as dt
import gc
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from urllib.parse import urlsplit
from uuid import UUID

import pandas as pd
import polars as pl
import pytest
import sqlalchemy as sa
from server_process import PASSWORD
from sqlalchemy import orm
from sqlalchemy.dialects.postgresql import insert

pytestmark = pytest.mark.plain_folder


@pytest.fixture(params=["local", "served"])
def engine(request, lake):
    url = f"skipstone://localhost/{lake}"
    if request.param == "served":
        account = request.getfixturevalue("account")
        address, user = urlsplit(account.server.url), f"{account.name}/boss"
        options = {"tls_ca": str(account.server.ca)}
        url = sa.URL.create(
            "skipstone+grpc", user, PASSWORD, address.hostname, address.port, "skipstone", options
        )
    engine = sa.create_engine(url)
    yield engine
    engine.dispose()


class Base(orm.DeclarativeBase):
    pass


class Team(Base):
    __tablename__ = "teams"
    __table_args__ = (sa.Index("by_name", "name", skipstone_using="bloom"), {"schema": "hr"})
    id: orm.Mapped[int] = orm.mapped_column(primary_key=True)
    name: orm.Mapped[str] = orm.mapped_column(unique=True)
    members: orm.Mapped[list["Member"]] = orm.relationship(cascade="all, delete-orphan")


class Member(Base):
    __tablename__ = "members"
    id: orm.Mapped[int] = orm.mapped_column(primary_key=True)
    team: orm.Mapped[int] = orm.mapped_column(sa.ForeignKey(Team.id))
    at: orm.Mapped[int] = orm.mapped_column(comment="a reserved word")


@pytest.fixture
def session(engine):
    with engine.begin() as connection:
        connection.execute(sa.schema.CreateSchema("hr"))
        Base.metadata.create_all(connection)
    with orm.Session(engine) as session:
        yield session


def test_the_orm(session):
    teams = [Team(name=f"t{n}", members=[Member(at=n), Member(at=n)]) for n in range(1500)]
    session.add_all(teams)
    session.commit()
    pairs = session.execute(sa.select(Team.name, Member.at).join(Team.members)).all()
    assert sorted(pairs) == sorted((f"t{n}", n) for n in [*range(1500)] * 2)

    with pytest.raises(sa.exc.IntegrityError), session.begin_nested():
        session.add(Team(name="t1"))
    teams[0].name = "first"
    session.delete(teams[1])
    session.commit()
    session.delete(teams[2])
    session.flush()
    session.rollback()
    upsert = insert(Team).values(id=teams[2].id, name="third")
    session.execute(
        upsert.on_conflict_do_update(index_elements=["id"], set_={"name": upsert.excluded.name})
    )
    names = session.scalars(sa.select(Team.name).order_by(Team.id).limit(3))
    assert names.all() == ["first", "third", "t3"]


def test_a_reflected_schema_can_be_created_again(session, engine):
    def definitions():
        with engine.connect() as connection:
            shows = ("SHOW CREATE TABLE " + name for name in ("hr.teams", "members", "odd"))
            return [connection.exec_driver_sql(each).scalar() for each in shows]

    with engine.begin() as connection:
        connection.exec_driver_sql("""
            CREATE TABLE odd (s STRUCT(a INT, "b c" TEXT[]), h HUGEINT, l DECIMAL(5, 2)[], f FLOAT);
            CREATE MATERIALIZED VIEW total AS SELECT sum(h) FROM odd""")
        inspector = sa.inspect(connection)
        assert inspector.get_materialized_view_names() == ["total"] and inspector.has_table("ODD")
        assert inspector.get_view_definition("total") == "SELECT sum(h) FROM odd"
        connection.exec_driver_sql("DROP MATERIALIZED VIEW total")
    before, metadata = definitions(), sa.MetaData()
    metadata.reflect(engine)
    metadata.drop_all(engine)
    metadata.create_all(engine)
    assert definitions() == before


def test_a_transaction_follows_its_connection_to_another_thread(session):
    with ThreadPoolExecutor(1) as other:
        other.submit(session.execute, sa.insert(Team).values(name="undone")).result()
    session.rollback()
    with ThreadPoolExecutor(1) as other:
        other.submit(session.execute, sa.insert(Team).values(name="kept")).result()
    session.commit()
    assert session.scalars(sa.select(Team.name)).all() == ["kept"]


VALUES = [
    (sa.BigInteger, 2**63 - 1),
    (sa.Float, 0.1 + 0.2),
    (sa.Numeric, Decimal("12345678901234567890.123456789")),
    (sa.Interval, dt.timedelta(days=-3, microseconds=5)),
    (sa.Uuid, UUID(int=7)),
    (sa.ARRAY(sa.String), ["a,b", None, "'"]),
    (sa.JSON, {"$": {'a."b"': [1, None]}}),
]


@pytest.mark.parametrize("count", [1, 3000])
def test_values_are_kept(engine, count):
    columns = [sa.Column(f"c{at}", type_) for at, (type_, _) in enumerate(VALUES)]
    table, row = sa.Table("t", sa.MetaData(), *columns), tuple(value for _, value in VALUES)
    with engine.begin() as connection:
        table.create(connection)
        connection.execute(table.insert(), [dict(zip(table.c.keys(), row, strict=True))] * count)
        assert connection.execute(table.select()).all() == [row] * count
        parts = sa.select(columns[-1]["$"]['a."b"'][0].as_integer(), columns[0] // 3)
        assert connection.execute(parts).first() == (1, (2**63 - 1) // 3)


def test_frames_keep_their_values(engine):
    frame = pl.DataFrame({
        "whole": [2**63 - 1, None], "fraction": [0.1 + 0.2, None], "text": ["é'%s?", ""],
        "flag": [True, None], "day": [dt.date(2024, 2, 29), None],
        "time": [dt.datetime(2024, 1, 2, 3, 4, 5, 678901), None],
        "instant": [dt.datetime(2024, 1, 2, 3, tzinfo=dt.UTC), None],
    })  # fmt: skip
    frame.write_database("of_polars", engine)
    frame.to_pandas(use_pyarrow_extension_array=True).to_sql("of_pandas", engine, index=False)
    for name in ("of_polars", "of_pandas"):
        assert pl.read_database(f"FROM {name}", engine).rows() == frame.rows()
    assert pd.read_sql_table("of_pandas", engine)["text"].tolist() == ["é'%s?", ""]


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore:::dlt")
def test_dlt_loads_and_merges(engine, tmp_path, monkeypatch):
    monkeypatch.setenv("RUNTIME__DLTHUB_TELEMETRY", "false")
    monkeypatch.setenv("DLT_DATA_DIR", str(tmp_path / "dlt"))
    import dlt

    pipeline = dlt.pipeline("p", destination=dlt.destinations.sqlalchemy(engine), dataset_name="d")
    first = [{"id": 1, "tags": ["a"], "price": 0.1}, {"id": 2, "tags": ["b"], "price": 0.2}]
    second = [{"id": 2, "tags": ["c"], "price": 0.3, "note": "new"}]
    for rows in (first, second):
        pipeline.run(rows, table_name="items", write_disposition="merge", primary_key="id")
    query = """SELECT id, price, note, value FROM d.items i
        JOIN d.items__tags t ON t._dlt_parent_id = i._dlt_id ORDER BY id"""
    with engine.connect() as connection:
        assert connection.exec_driver_sql(query).all() == [
            (1, 0.1, None, "a"),
            (2, 0.3, "new", "c"),
        ]


@pytest.mark.parametrize("url", ["skipstone://", "skipstone://host/lake", "skipstone+grpc:///lake"])
def test_a_url_that_names_no_lake_is_refused(url):
    with pytest.raises(sa.exc.ArgumentError, match="Name a"):
        sa.create_engine(url)


def test_the_collector_may_roll_a_connection_back_at_any_moment(engine):
    thresholds = gc.get_threshold()
    with engine.connect() as connection:
        try:
            for allocations in range(1, 150, 2):
                gc.collect(0)
                gc.disable()
                forgotten = [engine.connect()]
                forgotten[0].exec_driver_sql("SELECT 1").all()
                forgotten.append(forgotten)
                del forgotten
                gc.set_threshold(gc.get_count()[0] + allocations)
                gc.enable()
                assert connection.exec_driver_sql("SELECT 2").scalar() == 2
        finally:
            gc.enable()
            gc.set_threshold(*thresholds)
            gc.collect()
