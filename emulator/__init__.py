"""Runs Triton's final assembly for AMD GPUs on NumPy. docs/amd.md says what that shows, and what it does not."""
