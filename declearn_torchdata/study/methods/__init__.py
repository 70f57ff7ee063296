"""Methods that analyses are built from. Like them, they only ask for sums."""
