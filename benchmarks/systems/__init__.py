"""The systems that are measured: one module for each, with an adapter that takes a table.

Start with `base`, which defines what an adapter does. An adapter imports a peer's library only when
it is used, so that a part runs without the peers that it does not measure.
"""
