"""Ranks that share one machine, and stages over several."""
