"""A server that looks at its clients first, and a federation on one machine."""
