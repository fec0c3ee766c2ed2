"""Stretches of a transformer layer as single autograd nodes, made of the ops' kernels and any `Projection`.

They keep less than their parts would: a norm's output and a gated product are computed again in the backward. And
they fold the adds around a residual stream into kernels and products that run anyway. They serve eager calls on
plain tensors; each returns None for a call that it cannot serve, and a model then calls its modules.
"""
