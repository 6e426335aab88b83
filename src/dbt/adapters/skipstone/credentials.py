"""The fields of a dbt profile."""

from dataclasses import dataclass, field

from dbt.adapters.contracts.connection import Credentials
from dbt_common.exceptions import DbtConfigError

import skipstone
from skipstone.common.identifiers import CATALOG


@dataclass
class SkipstoneCredentials(Credentials):
    """A profile's target: a lake or a server, a schema, and the options of `skipstone.connect`.

    The option `threads` is called `engine_threads`, since dbt has a `threads` of its own.
    """

    database: str = CATALOG
    schema: str = "main"
    path: str = ""
    account: str | None = None
    user: str | None = None
    tls_ca: str | None = None
    read_only: bool = False
    memory_limit: str | None = None
    engine_threads: int | None = None
    cache_dir: str | None = None
    cache_size: str | int | None = None
    spill_size: str | int | None = None
    catalog: str | None = field(default=None, repr=False)  # its URL may have a password
    storage_options: dict[str, str] | None = field(default=None, repr=False)
    key: str | None = field(default=None, repr=False)
    password: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if not self.path:
            raise DbtConfigError(
                "The profile needs a path: a folder, s3://bucket/prefix or grpc://host:port."
            )
        if self.database != CATALOG:
            raise DbtConfigError(f'The database is always "{CATALOG}". Leave it out.')

    @property
    def type(self) -> str:
        return "skipstone"

    @property
    def unique_field(self) -> str:
        """What dbt's telemetry would hash to tell users apart. It is the same for all."""
        return CATALOG

    def _connection_keys(self) -> tuple[str, ...]:
        """Return the fields that `dbt debug` prints, and that Jinja's `target` has."""
        return ("path", "database", "schema", "account", "user", "read_only", "memory_limit")

    def connect(self) -> skipstone.Connection:
        db = skipstone.connect(
            self.path,
            account=self.account,
            user=self.user,
            tls_ca=self.tls_ca,
            read_only=self.read_only,
            memory_limit=self.memory_limit,
            threads=self.engine_threads,
            cache_dir=self.cache_dir,
            cache_size=self.cache_size,
            spill_size=self.spill_size,
            catalog=self.catalog,
            storage_options=self.storage_options,
            key=self.key,
            password=self.password,
        )
        db.sql("SET TimeZone = 'UTC'")  # dbt's batches are days and hours of UTC
        return db
