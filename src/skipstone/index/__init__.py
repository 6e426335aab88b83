"""Index kinds, one to a file, and the interface that they share with plug-ins. No I/O."""
