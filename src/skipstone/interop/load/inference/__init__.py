"""Infers the types of text columns from all their values. Start with value_profile.py."""
