"""What travels to a worker."""
