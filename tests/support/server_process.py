"""A real `skipstone serve` process on loopback, with accounts, users and clients for it."""

import datetime as dt
import ipaddress
import os
import re
import subprocess
import sys
import threading
import uuid
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import urlsplit

from skipstone import connect

PASSWORD = "correct horse: battery/staple é"


class Server:
    """A running server. `close` asserts that it exits cleanly and has logged no traceback.

    Args:
        options: Further arguments for its command line.
        certificate: The result of `make_certificate`, to serve over TLS.
        env: Further environment variables.

    Attributes:
        url: The address of Flight SQL.
        pg_url: The address of PostgreSQL's protocol.
        console: The address of the web console.
        log: What the server has written to standard error so far.
    """

    def __init__(self, lake, *options, certificate=None, env=None):
        tls = ["--tls-cert", certificate[0], "--tls-key", certificate[1]] if certificate else []
        ports = "--port", "0", "--pg-port", "0"
        command = [sys.executable, "-m", "skipstone", "serve", lake, *ports, *tls, *options]
        self.process = subprocess.Popen(
            command, stderr=subprocess.PIPE, text=True, env=os.environ | (env or {})
        )
        self.lake, self.ca, self.log = lake, certificate and certificate[0], ""
        for line in self.process.stderr:
            self.log += line
            if line.startswith("Console:"):
                break
        else:
            self.process.communicate()
            raise AssertionError(self.log)
        urls = dict(re.findall(r"(?m)^(Flight SQL|PostgreSQL|Console): +(\S+)", self.log))
        self.url, self.pg_url, self.console = (
            urls["Flight SQL"],
            urls["PostgreSQL"],
            urls["Console"],
        )
        self._listener = threading.Thread(target=self._listen)
        self._listener.start()

    def connect(self, user, **options):
        """Log in with Skipstone's own client."""
        return connect(
            self.url, **{"user": user, "password": PASSWORD, "tls_ca": self.ca} | options
        )

    def adbc(self, user, password=PASSWORD, autocommit=True):
        """Log in with the ADBC driver for Flight SQL."""
        from adbc_driver_flightsql import DatabaseOptions, dbapi

        options = {"username": user, "password": password}
        if self.ca:
            options[DatabaseOptions.TLS_ROOT_CERTS.value] = Path(self.ca).read_text()
        return dbapi.connect(self.url, options, autocommit=autocommit)

    def pg_login(self, user, password=PASSWORD):
        """Return the arguments with which a driver for PostgreSQL logs in."""
        port = urlsplit(self.pg_url).port
        return {"host": "127.0.0.1", "port": port, "user": user, "password": password}

    def psycopg(self, user, password=PASSWORD, **options):
        import psycopg

        tls = {"sslmode": "verify-full", "sslrootcert": str(self.ca)} if self.ca else {}
        options = {"autocommit": True, "dbname": "skipstone", **tls, **options}
        return psycopg.connect(**self.pg_login(user, password), **options)

    def children(self, word):
        """Return the ids of the server's processes whose command lines have this word."""
        lists = Path(f"/proc/{self.process.pid}/task").glob("*/children")
        ids = sorted(int(each) for found in lists for each in found.read_text().split())
        return [each for each in ids if word in Path(f"/proc/{each}/cmdline").read_text()]

    def resident_bytes(self, which="VmRSS"):
        """Return the resident memory of all workers, or with "VmHWM" the sum of their peaks."""
        texts = (Path(f"/proc/{each}/status").read_text() for each in self.children("serve_worker"))
        return sum(int(re.search(rf"{which}:\s*(\d+)", each)[1]) for each in texts) * 1024

    def close(self):
        self.process.terminate()
        try:
            self.process.wait(30)
        finally:
            self.process.kill()
            self._listener.join()
            self.process.stderr.close()
        assert self.process.returncode == 0 and "Traceback" not in self.log, self.log

    def _listen(self):
        for line in self.process.stderr:
            self.log += line


class Account:
    """A new account on a server, with the admin `boss` and the given users.

    `close` also closes the connections that `connect` and `adbc` have opened.

    Attributes:
        owner: A local connection to the account, which bypasses the server.
    """

    def __init__(self, server, *users):
        self.server, self.name, self.owner = server, f"a{uuid.uuid4().hex}", connect(server.lake)
        self.owner.sql(f"CREATE ACCOUNT {self.name}; USE ACCOUNT {self.name}")
        add_users(self.owner, *users, admin="boss")
        self._stack = ExitStack()

    def connect(self, user="boss", **options):
        return self._stack.enter_context(self.server.connect(f"{self.name}/{user}", **options))

    def adbc(self, user="boss", **options):
        return self._stack.enter_context(self.server.adbc(f"{self.name}/{user}", **options))

    def psycopg(self, user="boss", **options):
        return self._stack.enter_context(self.server.psycopg(f"{self.name}/{user}", **options))

    def close(self):
        self._stack.close()
        self.owner.close()


def add_users(db, *names, admin=None):
    """Create users who all have `PASSWORD`. `admin` names one more, who gets the admin role."""
    for name in (*names, *filter(None, [admin])):
        db.sql(f"CREATE USER {name} PASSWORD '{PASSWORD}'")
    if admin:
        db.sql(f"GRANT admin TO {admin}")


def make_certificate(folder):
    """Write a self-signed certificate for 127.0.0.1 and its key, and return the two paths."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes
    from cryptography.hazmat.primitives import serialization as form
    from cryptography.hazmat.primitives.asymmetric import ec

    key, now = ec.generate_private_key(ec.SECP256R1()), dt.datetime.now(dt.UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "127.0.0.1")])
    addresses = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    day = dt.timedelta(1)
    made = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    made = made.add_extension(addresses, False).add_extension(x509.BasicConstraints(True, 0), True)
    files = folder / "certificate.pem", folder / "key.pem"
    files[0].write_bytes(made.sign(key, hashes.SHA256()).public_bytes(form.Encoding.PEM))
    files[1].write_bytes(
        key.private_bytes(form.Encoding.PEM, form.PrivateFormat.PKCS8, form.NoEncryption())
    )
    return files
