"""Reads and writes quantized models. It needs safetensors, so it is imported on first use."""
