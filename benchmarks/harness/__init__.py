"""What all benchmarks share: the data, the queries, the timer and the report.

Start with `workload`, which defines the query classes a to e, and then `timing`.
"""
