"""What the warp-specialised Gluon kernels for Hopper share."""
