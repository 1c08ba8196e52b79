"""Runs a placed model: the lazy weight, prefetching, the memory ceiling and the boundaries between devices."""
