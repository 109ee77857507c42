"""Chooses an instance for a product: a filter by legality, then a tuned table or a cost model."""
