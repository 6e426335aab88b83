"""Pruning by probe queries."""
