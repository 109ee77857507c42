"""Other libraries' functions on gemmsmith's kernels: `gemmsmith.compat.fbgemm` and `gemmsmith.compat.torch`."""
