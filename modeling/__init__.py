"""What we ask of a transformers model: loading it, replacing its attention, its output layer in chunks, and adapters.

May import config.py and support/.
"""
