"""Many independent fits of one model, in one launch."""
