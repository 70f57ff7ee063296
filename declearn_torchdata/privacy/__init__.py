"""DP-SGD: with Opacus in one process, and in a declearn federation."""
