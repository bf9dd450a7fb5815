"""`python -m cobnut`, which is how `torchrun` starts the command."""

from cobnut._cli import app

app(prog_name="cobnut")
