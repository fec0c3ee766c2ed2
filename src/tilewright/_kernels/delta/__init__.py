"""One token of the gated delta rule, for the op and for the decoding step."""
