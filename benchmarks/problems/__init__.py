"""Inputs, float32 answers and the work that each shape needs: a module for each family of operators."""
