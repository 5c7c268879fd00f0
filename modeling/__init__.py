"""What we ask of a transformers model: loading it, replacing its attention, its output layer in chunks, and LoRA.

May import config.py and support/.
"""
