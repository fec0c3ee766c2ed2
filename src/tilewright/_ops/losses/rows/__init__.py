"""Losses that sum over the last axis: of classes (classes.py), or of a pair of vectors (pairs.py)."""
