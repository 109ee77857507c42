"""Decides which kernel instances exist, writes their sources and builds them. It never imports torch."""
