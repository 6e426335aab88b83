"""Real servers on loopback: moto for S3 and KMS, PostgreSQL, PgBouncer and Ray.

Each class starts its server when it is constructed, and stops it on `close()`. Tests usually get
them from the fixtures of conftest.py.
"""

import glob
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import suppress
from pathlib import Path

CREDENTIALS = {"access_key_id": "AKIATESTKEY", "secret_access_key": "the-s3-secret"}
PASSWORD = "the-postgres-password"


def stay_on_loopback():
    """Set the environment so that no client finds real credentials, or asks a cloud for any."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "SKIPSTONE_CATALOG"))]:
        del os.environ[name]
    for name in ("SKIPSTONE_KEY", "SKIPSTONE_WAREHOUSE", "RAY_ADDRESS"):
        os.environ.pop(name, None)
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # or Ray looks for its outer address
    os.environ |= {"AWS_EC2_METADATA_DISABLED": "true", "NO_PROXY": "127.0.0.1"}
    os.environ |= dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"), os.devnull)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_for_port(process, port):
    """Wait until the port accepts connections, or the process has ended."""
    while process.poll() is None:
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.05)


class Moto:
    """A stand-in for S3 and KMS. `s3` and `kms` are boto3 clients for it."""

    def __init__(self):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self._process = subprocess.Popen(
            [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(self.port)],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        wait_for_port(self._process, self.port)
        self.s3, self.kms = self._client("s3"), self._client("kms")

    def options(self, url=None):
        """Return `storage_options` for this server, or for a proxy to it at `url`."""
        return CREDENTIALS | {"endpoint": url or self.url, "region": "us-east-1"}

    def new_bucket(self):
        self.s3.create_bucket(Bucket=(name := f"b{uuid.uuid4().hex}"))
        return name

    def keys(self, bucket, prefix=""):
        pages = self.s3.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix)
        return [each["Key"] for page in pages for each in page.get("Contents", ())]

    def get(self, bucket, key):
        return self.s3.get_object(Bucket=bucket, Key=key)["Body"].read()

    def close(self):
        self._process.kill()
        self._process.wait()

    def _client(self, service):
        import boto3

        credentials = {f"aws_{name}": value for name, value in CREDENTIALS.items()}
        return boto3.client(service, "us-east-1", endpoint_url=self.url, **credentials)


def postgres_programs():
    """Return the folder of PostgreSQL's programs, or None. Debian keeps them off the PATH."""
    found = [shutil.which("initdb"), *sorted(glob.glob("/usr/lib/postgresql/*/bin/initdb"))[::-1]]
    return next((os.path.dirname(os.path.realpath(each)) for each in found if each), None)


class Postgres:
    """A PostgreSQL server with its data in a temporary folder."""

    def __init__(self):
        self.port, self._folder = free_port(), tempfile.mkdtemp(prefix="postgres-")
        self._user = "nobody" if os.geteuid() == 0 else None  # it refuses to run as root
        with open(f"{self._folder}/password", "w") as file:
            file.write(PASSWORD)
        if self._user:
            shutil.chown(self._folder, self._user)
        login = "--username=skipstone", "--pwfile=password", "--auth=scram-sha-256"
        self._run("initdb", *login, "--no-sync", "--encoding=UTF8", "--locale=C", "data")
        self._start()

    def new_url(self, port=None):
        """Return a catalog URL with a new schema. `port` may be that of a proxy or a pooler."""
        place = f"127.0.0.1:{port or self.port}/postgres?schema=s{uuid.uuid4().hex}"
        return f"postgresql://skipstone:{PASSWORD}@{place}&sslmode=disable"

    def crash_and_restart(self):
        self._stop()
        self._start()

    def make_standby(self):
        """Take a copy of the server as it is now, which gets no later commit."""
        source = f"host=127.0.0.1 port={self.port} user=skipstone password={PASSWORD}"
        self._run("pg_basebackup", "-d", source, "-D", "standby", "--checkpoint=fast", "--no-sync")

    def fail_over(self):
        """Replace the server with its standby, at the same address."""
        self._stop()
        shutil.rmtree(f"{self._folder}/data")
        os.rename(f"{self._folder}/standby", f"{self._folder}/data")
        self._start()

    def holds(self, text):
        """Whether any file of the server contains the text, its write-ahead log included."""
        return subprocess.run(["grep", "-rqaF", text, f"{self._folder}/data"]).returncode == 0

    def close(self):
        self._stop()
        shutil.rmtree(self._folder)

    def _start(self):
        settings = f"-p {self.port} -h 127.0.0.1 -c unix_socket_directories='' -c fsync=off"
        self._run("pg_ctl", "start", "--wait", "-D", "data", "-l", "log", "-o", settings)

    def _stop(self):
        self._run("pg_ctl", "stop", "--wait", "-D", "data", "--mode=immediate")

    def _run(self, program, *arguments):
        command = [f"{postgres_programs()}/{program}", *arguments]
        subprocess.run(command, cwd=self._folder, user=self._user, check=True, capture_output=True)


def pgbouncer_program():
    return shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")


class PgBouncer:
    """A pooler in transaction mode, which uses its connections to PostgreSQL in turn."""

    def __init__(self, postgres):
        self.port, self._folder = free_port(), Path(tempfile.mkdtemp(prefix="pgbouncer-"))
        self._folder.chmod(0o755)
        (self._folder / "users").write_text(f'"skipstone" "{PASSWORD}"')
        settings = {
            "listen_addr": "127.0.0.1", "listen_port": self.port, "unix_socket_dir": "",
            "auth_type": "scram-sha-256", "auth_file": "users", "pool_mode": "transaction",
            "server_round_robin": 1,
        }  # fmt: skip
        lines = ["[databases]", f"* = host=127.0.0.1 port={postgres.port}", "[pgbouncer]"]
        lines += (f"{name} = {value}" for name, value in settings.items())
        (self._folder / "settings").write_text("\n".join(lines))
        user = "nobody" if os.geteuid() == 0 else None  # it refuses to run as root
        command = [pgbouncer_program(), "--quiet", "settings"]
        self._process = subprocess.Popen(command, cwd=self._folder, user=user)
        wait_for_port(self._process, self.port)

    def close(self):
        self._process.kill()
        self._process.wait()
        shutil.rmtree(self._folder)


class RayCluster:
    """A Ray cluster of several nodes on this machine, run by a process of its own.

    All nodes are at 127.0.0.1, since a node at any other address would listen on every interface.

    Attributes:
        environment: The variables with which a program joins the cluster.
    """

    def __init__(self, nodes, cpus):
        self._folder = tempfile.mkdtemp(prefix="ray-", dir="/tmp")
        # With no such file in its home, Ray asks the clouds' metadata services where it runs.
        Path(self._folder, "ray_bootstrap_config.yaml").write_text("{}")
        self.environment = {
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "",  # or it reports that its reports are off
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": uuid.uuid4().hex,
        }
        self._process = subprocess.Popen(
            [sys.executable, __file__, str(nodes), str(cpus)],
            env=os.environ | self.environment | {"HOME": self._folder, "RAY_TMPDIR": self._folder},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.environment["RAY_ADDRESS"] = self._process.stdout.readline().strip()

    def lose_last_node(self):
        print(file=self._process.stdin, flush=True)
        self._process.stdout.readline()

    def close(self):
        self._process.communicate()
        shutil.rmtree(self._folder)


def _serve_ray(count, cpus):
    """Run the cluster until standard input ends. Each line of input removes the last node."""
    from ray.cluster_utils import Cluster

    cluster, size = Cluster(), {"num_cpus": int(cpus), "object_store_memory": 200 << 20}
    head = {"include_dashboard": False}
    nodes = [
        cluster.add_node(node_ip_address="127.0.0.1", **size, **({} if at else head))
        for at in range(int(count))
    ]
    print(cluster.address, flush=True)
    for _ in sys.stdin:
        cluster.remove_node(nodes.pop(), allow_graceful=False)
        print(flush=True)
    cluster.shutdown()


if __name__ == "__main__":
    _serve_ray(*sys.argv[1:])
