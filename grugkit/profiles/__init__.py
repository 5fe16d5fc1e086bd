"""How one handler serves a model, and the complete settings that follow from it."""
