"""What an export copies: `handler.py`, and those modules of `handler_features/` that its config asks for.

A sweep runs the same files. So they import only each other, the standard library, torch, numpy, regex and transformers
(4.51 or later). A schema also needs llguidance, an adapter peft, and quantising bitsandbytes.
"""
