"""One file or folder for each file format."""
