"""Group offloading with streams, on the schedule that diffusers uses (one block per group, no `record_stream`).

diffusers streams every block. Here as many stay on the GPU as the budget allows, so that the comparison is between
ways of streaming and not between amounts.
"""

import itertools
from collections.abc import Iterable

import torch
from torch import nn

from .cases import MB, Device

HEADROOM = 200 * MB  # For decoding's activations and the allocator's rounding.
IN_FLIGHT = 2  # The block that computes and the one that arrives.


class Group:
    """A block whose weights live in pinned memory, and on the GPU only around its forward."""

    def __init__(self, block: nn.Module, device: Device, stream: torch.cuda.Stream) -> None:
        self.device = device
        self.stream = stream
        self.weights = [(parameter, parameter.data.pin_memory()) for parameter in block.parameters()]
        self.prefetched = False
        self.next: Group | None = None
        self.release()
        block.register_forward_pre_hook(self.before_forward)
        block.register_forward_hook(self.after_forward)

    def fetch(self) -> None:
        with torch.cuda.stream(self.stream):
            for parameter, pinned in self.weights:
                parameter.data = pinned.to(self.device, non_blocking=True)
        self.prefetched = True

    def release(self) -> None:
        for parameter, pinned in self.weights:
            parameter.data = pinned
        self.prefetched = False

    def before_forward(self, *_: object) -> None:
        if not self.prefetched:
            self.fetch()
        self.stream.synchronize()
        if self.next is not None:
            self.next.fetch()

    def after_forward(self, *_: object) -> None:
        # The side stream may reuse this memory as soon as it is released.
        torch.cuda.current_stream(self.device).synchronize()
        self.release()


def offload(model: nn.Module, blocks: nn.ModuleList, device: Device, budget: int) -> None:
    """Moves a model from the CPU to `device`, but for the blocks that have to stream."""
    block_bytes = _nbytes(blocks[0].parameters())
    room = budget - HEADROOM - (_nbytes(model.parameters()) - _nbytes(blocks.parameters()))
    resident = min(max(room // block_bytes - IN_FLIGHT, 0), len(blocks))
    # Spread evenly, so that copies overlap the resident blocks' compute.
    staying = {len(blocks) * i // resident + len(blocks) // resident - 1 for i in range(resident)}
    stream = torch.cuda.Stream(device)
    groups = [Group(block, device, stream) for i, block in enumerate(blocks) if i not in staying]
    for group, following in itertools.pairwise(groups):
        group.next = following
    streamed = {parameter for group in groups for parameter, _ in group.weights}
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor not in streamed:
            tensor.data = tensor.data.to(device)


def _nbytes(tensors: Iterable[torch.Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)
