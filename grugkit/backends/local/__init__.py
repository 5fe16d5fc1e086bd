"""A model that grugkit loads, and serves under a profile: in this process, or on Ray's workers."""
