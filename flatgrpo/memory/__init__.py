"""How much memory each side needs, and how the two divide a device."""
