"""Box and mask heads that operate on regions of interest."""
