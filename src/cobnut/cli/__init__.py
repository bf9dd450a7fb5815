"""The `cobnut` command."""

from cobnut.cli.commands import app

__all__ = ["app"]
