"""The run folder, which is all that the sampler and the trainer share."""
