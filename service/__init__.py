"""The front doors. Their interface is the command line; nothing here is for importing."""
