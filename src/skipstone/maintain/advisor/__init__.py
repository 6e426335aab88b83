"""The advisor, which proposes indexes and materialized views for the recorded queries.

Start with `advisor.py`. It replans the queries (`workload.py`), lists candidates
(`index_candidates.py`, `view_candidates.py`), costs them on samples (`what_if.py`,
`view_costing.py`), and picks the best that fit the budget (`selection.py`).

"Work" here is the planner's measure of a scan: roughly its bytes, plus one for each row.
"""
