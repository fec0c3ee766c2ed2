"""`generate` on a patched model. transformers handles the arguments, and calls one of the methods that we override."""
