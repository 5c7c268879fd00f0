"""Rewards: the built-in ones, and calling the user's."""
