"""The implementations that are timed: tilewise and its peers."""
