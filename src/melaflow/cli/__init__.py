"""The `melaflow` command."""

from melaflow.cli.app import main

__all__ = ["main"]
