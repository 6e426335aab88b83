"""Starts a private Ray cluster on this machine. The child process runs this module as a script."""

from __future__ import annotations

import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from skipstone.common.system import memory_bytes
from skipstone.errors import OperationalError
from skipstone.store.backend.disk import translating_os_errors

SLOT = "skipstone_worker"
"""The Ray resource that a local worker reserves instead of CPUs, so workers may outnumber cores."""

SLOT_BYTES = 512 << 20  # the machine gets one slot for each such amount of its memory
# Ray's environment variables that keep it on loopback, and stop it from reporting usage.
ON_LOOPBACK = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",
}

_LONGEST_FOLDER = 38  # Ray's folder holds its sockets, and a socket's path has at most 107 bytes
_STOP_SECONDS = 20


class LocalRayCluster:
    """A one-node Ray cluster in a child process, which listens only on loopback.

    The child stops when its standard input closes, so it cannot outlive this process. Other users
    of the machine can reach its ports, but lack its token.

    Attributes:
        auth_environment: The environment variables, with that token, that a client needs.
    """

    def __init__(self, spill_root: Path) -> None:
        with translating_os_errors("create", spill_root):
            spill_root.mkdir(mode=0o700, parents=True, exist_ok=True)
        is_short = len(tempfile.gettempdir()) + len("/ray-12345678") <= _LONGEST_FOLDER
        folder = Path(tempfile.mkdtemp(prefix="ray-", dir=None if is_short else "/tmp"))
        # Without this file in HOME, Ray asks the cloud providers' metadata services where it runs.
        (folder / "ray_bootstrap_config.yaml").write_text("{}")
        self._folders = folder, spill_root / folder.name
        self.auth_environment = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        own = {"HOME": str(folder), "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        with tempfile.TemporaryFile("w+") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, *self._folders],
                stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, cwd=folder, text=True,
                env=os.environ | ON_LOOPBACK | self.auth_environment | own, start_new_session=True,
            )  # fmt: skip
            assert self._process.stdout
            try:
                self.address = self._process.stdout.readline().strip()
            except BaseException:
                # The child can stop only once it has started, and Ctrl-C should not wait for that.
                threading.Thread(target=self.stop, daemon=True).start()
                raise
            if not self.address:
                self.stop()
                log.seek(0)
                cause = log.read().strip().rpartition("\n")[2]
                raise OperationalError(f"Ray did not start on this machine: {cause}")

    def stop(self) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.communicate(".", _STOP_SECONDS)  # a fork may hold the pipe open
        _remove(self._folders)  # the child removes them too, unless it was killed


def _serve(folder: str, spill_folder: str) -> None:
    """In the child: start Ray, print its address, and stop at any input or at the end of input."""
    import ray

    from skipstone.cluster.workers.private_api import TEMP_FOLDER_OPTION

    os.mkdir(spill_folder, 0o700)
    try:
        context = ray.init(
            address="local", include_dashboard=False, num_cpus=0, num_gpus=0,
            resources={SLOT: max(1, memory_bytes() // SLOT_BYTES)}, log_to_driver=False,
            object_spilling_directory=spill_folder, **{TEMP_FOLDER_OPTION: folder},
        )  # fmt: skip
        print(context.address_info["address"], flush=True)
        sys.stdin.read(1)
    finally:
        ray.shutdown()
        _remove([folder, spill_folder])


def _remove(folders: Iterable[str | Path]) -> None:
    for each in folders:
        shutil.rmtree(each, ignore_errors=True)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
