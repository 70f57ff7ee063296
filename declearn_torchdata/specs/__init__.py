"""Describe one dataset, and compare several."""
