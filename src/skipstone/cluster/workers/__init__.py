"""The worker processes, and the Ray cluster that they run on.

`worker.py` is the actor, and `worker_runtime.py` runs its tasks. On the coordinator,
`worker_pool.py` starts and stops workers, over the connection that `ray_connection.py` holds.
"""
