"""The No-U-Turn sampler, as a state machine that any engine can run."""
