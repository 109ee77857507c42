"""What PyTorch sees of the operators: `torch.ops.gemmsmith`, for torch.compile, export and autograd."""
