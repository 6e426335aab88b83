"""What is held in memory of immutable files."""
