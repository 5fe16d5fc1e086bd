"""The modules that `handler.py` calls by name. An export holds those that its config asks for."""
