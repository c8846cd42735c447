"""A dense CRF between the classes of each vote (Ramasinghe et al. 2018), for the context model."""

from capsnet.ops.crf.dispatch import refined_sum

__all__ = ["refined_sum"]
