"""What ranks agree on when a call enters a model that is split into stages: inputs, random numbers and when to stop."""

import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from outsize.distributed.relay import Channel, Override, counting_writes


def coordinate(model: nn.Module, channel: Channel) -> None:
    _Entry(model, "_call_impl", channel)  # around the hooks too, since the memory ceiling may refuse a call from one
    if hasattr(model, "_get_stopping_criteria"):
        _Entry(model, "generate", channel)
        _Stopping(model, "_get_stopping_criteria", channel)


def captured_outputs() -> Any:
    """Where transformers' hooks put attentions and router logits, from deep inside a block."""
    capturing = sys.modules.get("transformers.utils.output_capturing")
    return capturing and capturing._active_collector.get()


class _Entry(Override):
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with self.channel.team.together("running the model") as is_outermost, counting_writes():
            self.channel.team.step(f"calling the model with {_summary((args, sorted(kwargs.items())))}")
            if not is_outermost:
                return self._original(*args, **kwargs)
            args, kwargs = tree_map_only(torch.Tensor, _writable, (args, kwargs))
            with _random_as_first_rank(self.channel):
                return self._original(*args, **kwargs)


def _writable(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone() if tensor.is_inference() else tensor


def _summary(inputs: Any) -> str:
    """Floating-point inputs go by their shape alone, since machines may round differently as they prepare them."""
    tensors = [leaf for leaf in tree_leaves(inputs) if isinstance(leaf, torch.Tensor)]
    checksum = 0
    for tensor in tensors:
        if not (tensor.is_floating_point() or tensor.is_complex()):
            checksum = zlib.crc32(tensor.cpu().numpy().tobytes(), checksum)
    return f"inputs of shapes {[list(tensor.shape) for tensor in tensors]} and checksum {checksum:08x}"


@contextmanager
def _random_as_first_rank(channel: Channel) -> Iterator[None]:
    """A rank that was seeded differently gets its own random numbers back afterwards."""
    own = channel.random_states()
    first = channel.team.gather("comparing seeds", own)[0]
    channel.set_random_states(first)
    try:
        yield
    finally:
        if own != first:
            channel.set_random_states(own)


class _Stopping(Override):
    """`max_time`, or a criterion of the user's, may end a sequence on one rank only. It then ends on all."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        criteria, team = self._original(*args, **kwargs), self.channel.team

        class Agreed(type(criteria)):  # type: ignore[misc]
            def __call__(self, *args: Any, **kwargs: Any) -> torch.Tensor:
                is_done = super().__call__(*args, **kwargs)
                if not any(team.step("deciding whether to stop", int(is_done.any()))):
                    return is_done
                return torch.tensor(team.gather("stopping", is_done.tolist())).any(0).to(is_done.device)

        return Agreed(criteria)
