"""A Ray cluster on this machine alone. It is a child process, which ends with its parent."""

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
from skipstone.store.backend.disk import explained

SLOT = "skipstone_worker"
"""The resource that a worker takes here, where there may be more workers than cores."""

SLOT_BYTES = 512 << 20
ON_LOOPBACK = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",
}

_LONGEST_FOLDER = 38  # Ray's sockets lie in it, and their paths may have 107 bytes
_STOP_SECONDS = 20


class LocalRayCluster:
    """Other users of the machine can reach its ports, but lack its token."""

    def __init__(self, spill_root: Path) -> None:
        with explained("create", spill_root):
            spill_root.mkdir(mode=0o700, parents=True, exist_ok=True)
        is_short = len(tempfile.gettempdir()) + len("/ray-12345678") <= _LONGEST_FOLDER
        folder = Path(tempfile.mkdtemp(prefix="ray-", dir=None if is_short else "/tmp"))
        # With no such file in its home, Ray asks the clouds' metadata services where it runs.
        (folder / "ray_bootstrap_config.yaml").write_text("{}")
        self._folders = folder, spill_root / folder.name
        self.access = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        own = {"HOME": str(folder), "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        with tempfile.TemporaryFile("w+") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, *self._folders],
                stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, cwd=folder, text=True,
                env=os.environ | ON_LOOPBACK | self.access | own, start_new_session=True,
            )  # fmt: skip
            assert self._process.stdout
            try:
                self.address = self._process.stdout.readline().strip()
            except (
                BaseException
            ):  # it cannot stop before it has started, which Ctrl-C need not await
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
        _remove(self._folders)  # it does so itself, unless it is killed


def _serve(folder: str, spill_folder: str) -> None:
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
