"""A job's part of EXPLAIN ANALYZE."""

from skipstone.cluster.scheduling.job import Job
from skipstone.common.formatting import counted


def describe(job: Job, scanned_bytes: int, unsplit: str) -> str:
    """`unsplit` says why the workers have only scanned, if they have."""
    warehouse = job.warehouse
    lines = [f"Warehouse {warehouse.name} ({warehouse.size}), {counted(job.steps, 'step')}:"]
    for number, each in enumerate(job.tallies):
        hits = f"{each.cache_hits:,} of {each.remote_files:,}" if each.remote_files else "0"
        presence = job.presence(number)
        lines.append(
            f"  worker {number} (process {presence.process} on {presence.machine}): "
            f"files {each.files:,}, stolen {each.stolen:,}, cache hits {hits}, "
            f"tasks {each.tasks:,}, {each.seconds * 1000:.1f} ms"
        )
    lines.append(
        f"  bytes: scanned {scanned_bytes:,}, sent by workers {job.exchanged:,}, "
        f"received by the coordinator {job.received:,}"
    )
    if job.repeated:
        lines.append(f"  tasks done again after a worker had failed: {job.repeated}")
    if unsplit:
        cause = unsplit.partition("\n")[0]
        lines.append(f"  The workers only scanned, and the coordinator did the rest: {cause}.")
    return "\n".join(lines)
