"""A Flower app whose sites train with differential privacy."""
