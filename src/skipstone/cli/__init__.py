"""The `skipstone` command, built with Click on the public Python API.

Start with `main`, which lists the subcommands. The larger ones have a module each. The docstring of
a command is its `--help` text.
"""
