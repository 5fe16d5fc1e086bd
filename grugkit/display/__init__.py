"""A run as text, HTML and figures."""
