"""Where text comes from. Code above this package knows only `backend` and `description`."""
