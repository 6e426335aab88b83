"""What users create."""
