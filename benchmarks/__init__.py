"""Outsize against its alternatives and the hardware's limits: `python -m benchmarks.cpu` and `benchmarks.gpu`.

The coordinating process imports no torch and holds no GPU: every contender runs in a fresh process of its own.
"""
