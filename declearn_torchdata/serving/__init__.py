"""Fetch and collate the batch for an index array: in this process, or in workers."""
