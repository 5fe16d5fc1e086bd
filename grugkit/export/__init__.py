"""Writing a folder that serves a setting. `writing` leads, and each `for_` module writes the files of one target."""
