"""Chooses an instance for a shape: a filter by legality, then a cost model."""
