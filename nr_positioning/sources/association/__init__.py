"""Association of RNTIs with robots."""
