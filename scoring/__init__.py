"""From completions to scores, in bounded time: calling the user's rewards, and the built-in ones.

May import modeling/, config.py, processes.py and support/.
"""
