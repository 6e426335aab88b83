"""Runs the command line, for `python -m skipstone`."""

from skipstone.cli.main import main

main()
