"""The limits of a server, both the fixed and the configurable ones. Times are in seconds."""

from dataclasses import dataclass

MAX_SESSIONS = 256
"""How many sessions of one account may have a DuckDB open."""

MAX_LOGINS = 1024
"""How many sessions one user may have. One more login ends the least recently used."""

# For each session. One transaction too many is refused; an old result or statement is evicted.
MAX_TRANSACTIONS = 64
MAX_RESULTS = 32
MAX_PREPARED = 1024

# How long each may go unused: a login, a DuckDB that holds no state, and a result. A result's time
# is cut to `Limits.query_seconds` if that is less, but not to below IDLE_ENGINE.
IDLE_SESSION = 3600
IDLE_ENGINE = 60
IDLE_RESULT = 600

SHUTDOWN_GRACE = 10
"""How long running statements may go on after SIGTERM."""


@dataclass(frozen=True)
class Limits:
    """The limits that the options of `skipstone serve` set.

    Attributes:
        query_seconds: How long a statement may run, and also how long it may wait to start.
        query_memory: The memory limit of each session's DuckDB, in bytes.
        memory: The memory limit of the whole process, in bytes.
        concurrency: How many requests of one account may run at once.
        token_seconds: How long a login lasts.
    """

    query_seconds: float
    query_memory: int
    memory: int
    concurrency: int
    token_seconds: float

    @property
    def message_bytes(self) -> int:
        """The size limit of one message. It is low, since the server holds and copies several."""
        return min(self.memory // 16, 10**9)
