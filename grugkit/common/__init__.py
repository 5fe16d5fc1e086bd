"""Messages, markup and fingerprints, which every other package may use."""
