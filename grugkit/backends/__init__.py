"""Where text comes from. Code above this package knows only `protocol` and `deployment`."""
