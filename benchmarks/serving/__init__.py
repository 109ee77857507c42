"""Times the real vLLM engine, with its own kernels and with gemmsmith's plug-in."""
