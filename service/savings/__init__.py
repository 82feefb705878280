"""What this server has saved, apart from what any prefix cache would have."""
