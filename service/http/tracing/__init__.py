"""Following one request: its ID, its line in the access log, and its spans. None of them holds a prompt or a key."""
