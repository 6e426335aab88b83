"""What a server allows. Times are in seconds."""

from dataclasses import dataclass

MAX_SESSIONS = 256
"""Of one account, that have an engine."""

MAX_LOGINS = 1024
"""Of one user. The one that was used longest ago makes room."""

MAX_TRANSACTIONS = 64
MAX_RESULTS = 32
MAX_PREPARED = 1024
"""These three are of one session. An old result or prepared statement makes room."""

IDLE_SESSION = 3600
IDLE_ENGINE = 60
IDLE_RESULT = 600
PARTING = 10
"""How long running statements may go on after SIGTERM."""


@dataclass(frozen=True)
class Limits:
    """`memory` is in bytes, and for the whole server. `concurrency` is of one account."""

    query_seconds: float
    query_memory: int
    memory: int
    concurrency: int
    token_seconds: float

    @property
    def message_bytes(self) -> int:
        """The most that one message may have. The server holds a few, and copies each."""
        return min(self.memory // 16, 10**9)
