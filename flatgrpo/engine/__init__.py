"""The inference engine, which samples tokens for requests."""
