"""From an index array to a batch: in this process, or in workers."""
