"""Folders, tars and zips: list the files once, read any by position."""
