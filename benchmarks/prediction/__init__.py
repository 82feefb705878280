"""How well each predictor does on tenants and packages that it has not seen, and what it costs."""
