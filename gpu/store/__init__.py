"""Who keeps which slot. This is bookkeeping on the host: the tensors belong to the model's runner."""
