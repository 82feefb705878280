"""One module for each subcommand. `register` adds its arguments, and sets `run`."""
