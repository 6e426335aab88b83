"""Cubes: their manifests, the SQL that reads them, and their writer."""
