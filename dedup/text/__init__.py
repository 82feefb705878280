"""From a prompt to its token IDs, exactly as `transformers` gives them."""
