"""The weight formats and the activations in PyTorch, and `PackedWeight`: how it is made, held and saved."""
