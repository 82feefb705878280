"""The engine on a GPU, with a Llama of the 8B shape and random weights. It needs no download."""
