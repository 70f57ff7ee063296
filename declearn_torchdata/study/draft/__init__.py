"""A first study file, drafted from a table."""
