"""The record of what the lake holds at each version. The only user of SQLAlchemy."""
