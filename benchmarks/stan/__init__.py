"""Real Stan programs, beside CmdStan and stanli. Run `python -m benchmarks.stan`."""
