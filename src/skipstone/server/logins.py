"""Checks passwords, and slows down guessing. No response reveals whether a user exists."""

from __future__ import annotations

import secrets
import threading
import time
from dataclasses import dataclass, field

from skipstone.catalog.admin import passwords
from skipstone.common.identifiers import DEFAULT_ACCOUNT, fold_case
from skipstone.errors import AccessError
from skipstone.model.state.privileges import Principal
from skipstone.server import metrics
from skipstone.server.tenants import Tenant, Tenants

_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 8.0
_LONGEST_WAIT = 30  # seconds, for the earlier attempts at the same name
_FORGET_AFTER_SECONDS = 900
_LONGEST_LOGIN = 300  # characters of "account/user"
_MAX_WAITING = 512  # each has a thread, even after its caller has hung up
_TOO_MANY = "There have been too many attempts to log in. Try again later."
_CONCURRENT_HASHES = 2  # each hash takes 64 MB


@dataclass
class _Attempts:
    """The throttle of one login name. Attempts at that name run one at a time."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    pause: float = 0
    last: float = field(default_factory=time.monotonic)


class Logins:
    """Authenticates users, and throttles the attempts at each login name.

    An unknown name is throttled and hashed like a real one, so that timing does not give it away.
    """

    def __init__(self, tenants: Tenants) -> None:
        self._tenants = tenants
        self._attempts: dict[tuple[str, str], _Attempts] = {}
        self._hashing = threading.Semaphore(_CONCURRENT_HASHES)
        self._waiting = threading.Semaphore(_MAX_WAITING)
        self._decoy_hash = passwords.hash_password(secrets.token_hex())

    def check(self, login: str, password: str) -> tuple[Tenant, Principal]:
        """Return the account and the user for "account/user" or "user", or raise AccessError."""
        if not self._waiting.acquire(blocking=False):
            metrics.LOGINS.labels("refused").inc()
            raise AccessError(_TOO_MANY)
        try:
            return self._check_throttled(login, password)
        finally:
            self._waiting.release()

    def _check_throttled(self, login: str, password: str) -> tuple[Tenant, Principal]:
        """Check a password after the name's pause, which each failure doubles."""
        account, _, name = login[:_LONGEST_LOGIN].rpartition("/")
        key = fold_case(account or DEFAULT_ACCOUNT), fold_case(name)
        attempts = self._attempts.setdefault(key, _Attempts())
        if not attempts.lock.acquire(timeout=_LONGEST_WAIT):
            metrics.LOGINS.labels("refused").inc()
            raise AccessError(_TOO_MANY)
        try:
            time.sleep(max(0, attempts.last + attempts.pause - time.monotonic()))
            found = self._find(*key, password)
            longer = min(_LONGEST_PAUSE, 2 * attempts.pause or _FIRST_PAUSE)
            attempts.pause, attempts.last = 0 if found else longer, time.monotonic()
        finally:
            attempts.lock.release()
        metrics.LOGINS.labels("ok" if found else "refused").inc()
        if found is None:
            raise AccessError("The login or the password is wrong.")
        return found

    def forget_old(self) -> None:
        """Drop the throttles of the names that nobody has tried lately."""
        for key, attempts in self._attempts.copy().items():
            if (
                time.monotonic() - attempts.last > _FORGET_AFTER_SECONDS
                and not attempts.lock.locked()
            ):
                del self._attempts[key]

    def _find(self, account: str, name: str, password: str) -> tuple[Tenant, Principal] | None:
        tenant = self._tenants.find(account)
        user = tenant and tenant.lake.catalog.principal_store.latest().find("user", name)
        with self._hashing:
            is_right = passwords.matches(
                (user and user.password_hash) or self._decoy_hash, password
            )
        return (tenant, user) if tenant and user and is_right else None
