"""The errors that Outsize raises. Each message names the cause and the way out."""


class OutsizeError(Exception):
    """Base of every error that Outsize raises."""


class BudgetError(OutsizeError):
    """A size is not valid, or the job does not fit in the memory allowed."""


class PlanError(OutsizeError, ValueError):
    """A device, device map or other placement option cannot be followed."""


class CheckpointError(OutsizeError, ValueError):
    """A checkpoint is missing, damaged, unsafe, or does not match the model."""


class RankError(OutsizeError):
    """Another rank has failed, has died, or is not doing what this one is."""
