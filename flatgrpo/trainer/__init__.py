"""From a step's samples to new weights."""
