"""A finished study as a page."""
