"""The dialect by which SQLAlchemy uses a lake, in this process or through a server.

Start with `drivers.py`. `compilers.py` has the SQL that differs from PostgreSQL's, and
`reflection.py` describes the tables that exist.
"""
