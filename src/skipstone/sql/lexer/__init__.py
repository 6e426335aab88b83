"""Questions that tokens alone can answer."""
