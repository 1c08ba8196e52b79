"""Changes offloaded weights. The checkpoint is never touched: the new value goes to the offload folder or the host."""

from collections.abc import Sequence
from typing import Any

import torch

from outsize.checkpoint.storageless import Call, Storageless
from outsize.errors import BudgetError, OutsizeError
from outsize.planning.sizes import format_size


def write(call: Call, written: Sequence[Storageless]) -> Any:
    """Runs an operator on copies of the weights that it writes to, and stores them."""
    backings = list({id(tensor._backing): tensor._backing for tensor in written}.values())
    if len(backings) > 1 and call.op._opname.startswith("_foreach_"):  # an optimizer step, on the whole model
        for index in range(len(call.args[0])):
            call.op(
                *(value[index : index + 1] if isinstance(value, list) else value for value in call.args), **call.kwargs
            )
        return None
    for backing in backings:
        _require_editable(backing, call)
    copies = {id(backing): backing.streamer.read_for_edit(backing.weight) for backing in backings}
    stand_ins: dict[int, tuple[torch.Tensor, Storageless]] = {}

    def stand_in(lazy: Storageless) -> torch.Tensor:
        if id(lazy._backing) not in copies:
            return lazy
        real = lazy._layout.over(copies[id(lazy._backing)].view(lazy.dtype))
        stand_ins[id(real)] = real, lazy
        return real

    result = call.run(stand_in)
    if any(real.shape != lazy.shape for real, lazy in stand_ins.values()):
        raise _reshaping(backings[0], call)
    sources = [backing.store(copies[id(backing)]) for backing in backings]  # all or none, should the disk be full
    for backing, source in zip(backings, sources, strict=True):
        backing.streamer.replace(backing.weight, source)
    if isinstance(result, tuple):
        return tuple(stand_ins.get(id(item), (None, item))[1] for item in result)
    return stand_ins.get(id(result), (None, result))[1]


def _require_editable(backing: Any, call: Call) -> None:
    name, largest = backing.weight.name, backing.streamer.transfer.largest(backing.weight.device)
    if torch.Tag.inplace_view in call.op.tags:
        raise _reshaping(backing, call)
    if backing.is_stale:
        raise OutsizeError(f"This view of {name!r} is from before the weight moved. Take it from the model again.")
    if backing.nbytes > largest:
        raise BudgetError(
            f"{name!r} ({format_size(backing.nbytes)}) is larger than the staging ({format_size(largest)}), so it "
            "cannot be edited while offloaded. Raise max_memory, or keep it resident with device_map."
        )


def _reshaping(backing: Any, call: Call) -> OutsizeError:
    name = backing.weight.name
    return OutsizeError(f"{name!r} is offloaded, so {call.op._opname} cannot reshape it. Assign to its .data instead.")
