"""SQL as text: parsing the user's statements, and generating SQL for DuckDB. No I/O.

Only the outline of a statement is parsed here. Queries and expressions stay text, since DuckDB
alone defines what they mean.

`lexer` splits text into tokens, and `parser` turns those into the classes of `ast.py` and
`ast_statements.py`. `codegen` and `quoting.py` go the other way. Start with `parser/script.py`.
"""
