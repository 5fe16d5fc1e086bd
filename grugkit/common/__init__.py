"""Messages, markup, files and fingerprints, which every other package may use."""
