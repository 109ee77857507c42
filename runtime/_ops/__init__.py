"""The operators by subject. Each subject has its functions, their plans, their CPU reference and their gradients."""
