"""Materialise samples once, into columns in memory or on disk."""
