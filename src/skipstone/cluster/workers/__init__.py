"""Ray, and the processes on it."""
