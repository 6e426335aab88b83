"""Every use of a part of Ray that is not public.

These are why Ray is pinned to one minor version. Check each of them before the pin is raised.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import ray
from ray._private import auto_init_hook, ray_constants
from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]

TEMP_FOLDER_OPTION = "_temp_dir"
"""The argument of `ray.init` that sets the folder for a new cluster's sockets and logs."""

_ORIGINAL_PRINT = ray._private.worker.print_to_stdstream


def disable_auto_connect() -> None:
    """Keep Ray from starting a cluster of its own when it is called while disconnected."""
    auto_init_hook.enable_auto_connect = False


def disable_failure_signal_handler() -> None:
    """Keep `ray.init` from installing its handlers for fatal signals."""
    ray_constants.RAY_DISABLE_FAILURE_SIGNAL_HANDLER = True


def redirect_messages(receive: Callable[[Sequence[str]], None]) -> None:
    """Pass the lines that Ray would print to `receive`. Call this before `ray.init`."""

    def forward(data: dict[str, Any], ignore_prefix: bool) -> None:
        receive(data["lines"])

    ray._private.worker.print_to_stdstream = forward


def restore_messages() -> None:
    """Undo `redirect_messages`."""
    ray._private.worker.print_to_stdstream = _ORIGINAL_PRINT


def reload_environment() -> None:
    """Make Ray read its environment variables again. It otherwise reads them only once."""
    flag = ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR
    ray_constants.ENABLE_RAY_CLUSTER = ray_constants.env_bool(
        flag, not ray_constants.IS_WINDOWS_OR_OSX
    )
    Config.initialize("")
    AuthenticationTokenLoader.instance().reset_cache()


def free_resources_by_node() -> Iterable[Mapping[str, float]]:
    """Return each node's unreserved resources. The public API gives only their sum."""
    by_node: dict[str, dict[str, float]] = ray._private.state.available_resources_per_node()
    return by_node.values()
