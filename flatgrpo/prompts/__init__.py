"""From a user's data to each step's prompts."""
