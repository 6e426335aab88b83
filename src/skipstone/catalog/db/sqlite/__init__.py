"""A catalog in a SQLite file, which the processes of one host share."""
