"""How far blend is from a full prefill, beside other rules for choosing what to recompute."""
