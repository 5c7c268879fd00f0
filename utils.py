"""What a researcher changes around the loss: the optimizer, its schedule, and the line that a step prints."""
