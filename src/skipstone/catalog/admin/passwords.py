"""Hashes passwords with Argon2id, and checks them. Only the hash is ever stored."""

from skipstone.errors import OperationalError, ProgrammingError, require

_MAX_LENGTH = 1024


def hash_password(password: str) -> str:
    require("server")
    from argon2 import PasswordHasher

    if not 0 < len(password) <= _MAX_LENGTH:
        raise ProgrammingError(f"A password has from 1 to {_MAX_LENGTH:,} characters.")
    return PasswordHasher().hash(password)


def matches(password_hash: str, password: str) -> bool:
    from argon2 import PasswordHasher
    from argon2.exceptions import VerificationError, VerifyMismatchError

    try:
        return PasswordHasher().verify(password_hash, password)
    except VerifyMismatchError:
        return False
    except VerificationError as error:  # such as for lack of memory
        raise OperationalError(f"The password could not be checked: {error}.") from None
