"""SQL text: statements in, quoted names and values out. No I/O."""
