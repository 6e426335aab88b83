"""Connections, results and DB-API cursors."""
