"""The fused and the batched engine. They run any sampler, and know none."""
