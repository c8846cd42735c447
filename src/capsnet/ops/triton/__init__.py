"""The GPU back end of `dynamic_routing`. Triton itself is imported at the first launch."""
