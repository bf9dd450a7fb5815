"""The `cobnut` command."""

from cobnut._cli.commands import app

__all__ = ["app"]
