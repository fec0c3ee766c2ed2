"""What ops share: the SIMD headers, the launcher, device functions, formats, products. It imports only `_runtime`."""
