"""A study file, run from the raw exports to a report and predictions."""
