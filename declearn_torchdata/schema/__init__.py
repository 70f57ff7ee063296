"""What a sample is: named fields, resolved once and encoded by one policy."""
