"""Region proposal networks."""
