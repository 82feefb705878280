"""What stays in a small pool: the eviction policy and speculation beside LRU. It counts tokens, and times nothing."""
