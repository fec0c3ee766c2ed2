"""The losses of `tw.losses` and `tw.rl`: a folder for each skeleton, and beside them what they share."""
