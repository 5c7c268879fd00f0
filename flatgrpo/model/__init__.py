"""HF models: loading and saving them, and running their own layers for the engine and the trainer."""
