"""The run folder, which is all that sampler and trainer have in common: rollouts, weights, metrics, locks, resuming.

May import modeling/, config.py, processes.py and support/.
"""
