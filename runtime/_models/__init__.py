"""Puts our layers into existing models. Nothing here imports transformers until a model of its is at hand."""
