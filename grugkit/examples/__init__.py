"""Examples: reading their files and columns, and splitting them into the tuning and the held-out split."""
