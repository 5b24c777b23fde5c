"""Feature pyramids on top of a backbone."""
