"""New cubes."""
