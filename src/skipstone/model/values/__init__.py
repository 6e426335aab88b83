"""Types, and statistics on them."""
