"""Where blocks go when they leave the pool: pinned host memory, then disk."""
