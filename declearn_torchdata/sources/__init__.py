"""Where rows are stored, and how a batch of them is fetched in one call."""
