"""Handlers of the statements and API calls that write rows, and of COPY TO.

Start with `insert` or `update_delete_merge`. `on_conflict` and `merge_inputs` serve those two.
`write_data` takes rows from Python, and `copy_from` from files; both write through a `WriteTarget`
of `write_modes`.
"""
