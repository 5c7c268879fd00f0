"""Environments and tools: the other side of an episode."""
