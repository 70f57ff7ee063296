"""The `declearn-torchdata` command."""
