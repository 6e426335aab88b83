"""The parser, which turns SQL text into statement objects.

Start with `script.py`, the entry point. `parser.py` dispatches on a statement's first word to the
other modules, each of which parses one family of statements.
"""
