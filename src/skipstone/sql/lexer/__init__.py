"""The SQL tokenizer, and what can be learned from tokens without a parser.

Start with `tokenizer.py`. The other modules use it to find a statement's parameters, names and
literals, and to edit its text.
"""
