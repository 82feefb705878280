"""From request logs to what repeats, what sharing would save, and what to publish."""
