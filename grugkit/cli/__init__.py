"""The `grugkit` command."""

from .commands import main
