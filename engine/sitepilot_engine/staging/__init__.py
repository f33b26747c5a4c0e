"""File transfer: inputs to a site, and outputs, logs and checkpoints from it."""
