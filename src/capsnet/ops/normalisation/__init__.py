"""What lies between two convolutions: max pooling, and batch normalisation with its activation."""

from capsnet.ops.normalisation.dispatch import batch_norm_activation, max_pool

__all__ = ["batch_norm_activation", "max_pool"]
