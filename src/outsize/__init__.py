"""Runs a PyTorch model that does not fit in memory."""

from outsize.api import dispatch, from_pretrained, load, plan, quantize, save, stats
from outsize.empty import init_empty_weights
from outsize.errors import BudgetError, CheckpointError, OutsizeError, PlanError, RankError
from outsize.planning.plan import Plan
from outsize.runtime.runtime import Stats

__all__ = [
    "BudgetError",
    "CheckpointError",
    "OutsizeError",
    "Plan",
    "PlanError",
    "RankError",
    "Stats",
    "dispatch",
    "from_pretrained",
    "init_empty_weights",
    "load",
    "plan",
    "quantize",
    "save",
    "stats",
]
