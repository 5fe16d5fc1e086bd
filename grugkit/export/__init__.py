"""Writing a deployment, and checking it."""
