"""Chat templates: from messages to the model's context, and from the model's turn back to a message."""
