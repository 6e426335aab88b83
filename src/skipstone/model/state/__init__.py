"""The lake at one version."""
