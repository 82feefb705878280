"""What each kind of cache would compute and store on a log."""
