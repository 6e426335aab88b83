"""The systems that are measured, each behind an adapter."""
