"""The server: who is calling, what they may do, and every route but those of the model APIs."""
