"""The `hyenakit` command."""

from hyenakit.cli.entry import main

__all__ = ["main"]
