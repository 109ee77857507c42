"""Writes a converted model in the format of the compressed-tensors library, which vLLM and others read."""
