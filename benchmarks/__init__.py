"""Times gemmsmith beside PyTorch, MSLK and vLLM. README.md in this folder gives the method."""
