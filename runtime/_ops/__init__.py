"""The operators: argument checks, the plan for a GPU, and the reference for a CPU."""
