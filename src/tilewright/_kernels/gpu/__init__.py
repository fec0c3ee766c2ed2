"""What Triton kernels share, on every GPU."""
