"""Keeps copies up to date and cubes few. Changes no answer."""
