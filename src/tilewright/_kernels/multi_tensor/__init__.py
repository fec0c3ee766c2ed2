"""Kernels that take a whole list of tensors in one launch, or in one threaded region."""
