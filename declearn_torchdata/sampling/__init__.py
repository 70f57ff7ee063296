"""Which rows go in which batch."""
