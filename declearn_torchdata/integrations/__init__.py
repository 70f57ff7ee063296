"""Bridges to other frameworks. Only the public names and the commands import them."""
