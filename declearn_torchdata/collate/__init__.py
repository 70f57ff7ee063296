"""From columns to `(X, y, w)`: stacking, padding and named fields."""
