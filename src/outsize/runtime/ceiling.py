"""Keeps one device inside its budget while the model runs."""

import logging
import time
from collections.abc import Callable, Sequence

import torch

from outsize.accelerator import Device, torch_device
from outsize.checkpoint.storageless import Storageless
from outsize.errors import BudgetError
from outsize.planning.budget import MiB
from outsize.planning.inventory import Role
from outsize.planning.plan import Plan, footprint
from outsize.planning.sizes import format_size
from outsize.runtime.compiled import is_inside_graph
from outsize.runtime.lazy import LazyWeight
from outsize.runtime.meter import graphs_compiled, release_cached, used_bytes
from outsize.runtime.residency import Tenant
from outsize.runtime.streamer import Streamer

# Thread pools, generated kernels and workspaces take up to this much in a first call, however small the model.
_NOISE = {"cpu": 32 * MiB, "gpu": 64 * MiB}
# Measuring costs about as much as a small operator, so those are only sampled.
_LARGE_OPERATOR = MiB
_SAMPLE_SECONDS = 0.02
_SMALLEST_WORTH_MOVING = 64 * 1024
_GOLDEN_RATIO = 0.6180339887
_logger = logging.getLogger(__name__)


class Ceiling:
    """Note [What a call uses]

    A call is charged with the tensors that it is passed and with all that the process gains while it runs. What the
    process gains between calls is the program's own. When the charge outgrows the reserve, resident weights give way,
    and they come back at the start of a call that leaves room for them.
    """

    def __init__(
        self,
        plan: Plan,
        device: Device,
        tenants: Sequence[Tenant],
        streamer: Streamer,
        relocate: Callable[[Sequence[Tenant], bool], None],
    ) -> None:
        self._plan = plan
        self._device = device
        self._streamer = streamer
        self._relocate = relocate
        self._noise = _NOISE["cpu" if device == "cpu" else "gpu"]
        self._reserve = plan.budget.limits[device] - plan.committed(device)
        own = [tenant for tenant in tenants if tenant.device == device]
        residents = [tenant for tenant in own if tenant.tier == device]
        self._resident_bytes = sum(map(self._size, residents))
        self._yielding = self._in_order_of_yielding(residents)
        self._away: list[Tenant] = []
        self._freed = 0
        self._foreign: int | None = None
        self._carried = self._estimate = 0
        self._next_measurement = 0.0
        self._charged = self._graphs = 0
        self._tokens = self._growth = 0
        self.share_of_layers = len(own) / len(tenants)
        self.peak = self._resident_bytes

    def begin_call(self, tokens: int, carried: int, estimate: int) -> None:
        if tokens >= self._tokens:  # what the last call really took is a better guide, if this one is no smaller
            estimate = max(estimate, self._growth)
        self._tokens, self._carried, self._estimate, self._growth = tokens, carried, estimate, 0
        self._graphs = graphs_compiled()
        unexplained = used_bytes(self._device) - self._held - carried
        self._foreign = unexplained if self._foreign is None else min(self._foreign, unexplained)
        spare = self._allowed - carried - estimate
        returning = self._that_fit(spare - self._reserve // 8)
        if returning or unexplained - self._foreign > max(spare, self._noise):
            # The gain may be only the allocator's leftovers. What it cannot give back is the program's.
            release_cached(self._device)
            self._foreign = used_bytes(self._device) - self._held - carried
        if returning:
            self._come_back(returning)
        elif spare < 0 and carried + estimate > self._noise:
            self._give_way(-spare)
        self._measure()

    def end_call(self) -> None:
        self._measure()

    def make_room(self, certain: int, likely: int) -> None:
        """Before an operator that is `certain` to allocate so many bytes, and with its neighbours `likely` more."""
        if likely < _LARGE_OPERATOR and time.monotonic() < self._next_measurement:
            return
        charged = self._measure()
        self._growth = max(self._growth, charged + likely - self._carried)
        if charged + likely <= max(self._allowed, self._noise):
            self._record(charged + certain)
            return
        # The allocator's leftovers count here. Were they only released, they would be back by the next operator.
        in_graph = is_inside_graph()
        self._give_way(0 if in_graph else charged + likely - self._allowed)
        needed = self._measure() + certain
        if needed > max(self._allowed, self._noise):
            raise self._refusal(max(needed, self._carried + self._estimate), in_graph)
        self._record(needed)

    def _refusal(self, needed: int, in_graph: bool) -> BudgetError:
        total = self._plan.budget.limits[self._device] - self._allowed + needed
        advice = ", even with all weights offloaded that can be. Raise max_memory, or use a smaller input"
        if in_graph:
            advice = f", as weights cannot give way inside a compiled graph. Raise reserve above {format_size(needed)}"
        advice += ", or call under torch.no_grad()." if torch.is_grad_enabled() else "."
        return self._plan.budget.too_small(self._device, "this call needs at least", total, advice)

    @property
    def _held(self) -> int:
        return self._resident_bytes - self._freed + self._streamer.allocated_bytes(self._device)

    @property
    def _allowed(self) -> int:
        return self._reserve + self._freed

    def _size(self, tenant: Tenant) -> int:
        return footprint(tenant.weight.nbytes, self._device)

    def _measure(self) -> int:
        self._next_measurement = time.monotonic() + _SAMPLE_SECONDS
        unexplained = used_bytes(self._device) - self._held
        if self._graphs != (graphs := graphs_compiled()):  # the compiler's memory is the program's, not the call's
            self._graphs, self._foreign = graphs, unexplained - self._charged
        charged = self._charged = unexplained - (self._foreign or 0)
        self._record(charged)
        return charged

    def _record(self, charged: int) -> None:
        window = self._plan.staging[self._device].window
        self.peak = max(self.peak, self._held + window + charged)

    def _in_order_of_yielding(self, residents: Sequence[Tenant]) -> list[Tenant]:
        """Embeddings cost least to stream, and weights that would need tiles most. The rest leave evenly spread."""
        ring = self._plan.staging[self._device].ring

        def rank(item: tuple[int, Tenant]) -> tuple[bool, bool, float]:
            index, tenant = item
            return tenant.weight.role is not Role.TABLE, 2 * tenant.weight.nbytes > ring, index * _GOLDEN_RATIO % 1

        movable = [
            tenant
            for tenant in residents
            if tenant.weight.role is not Role.FIXED
            and tenant.weight.preloaded_by is None
            and tenant.weight.nbytes >= _SMALLEST_WORTH_MOVING
        ]
        return [tenant for _, tenant in sorted(enumerate(movable), key=rank)]

    def _give_way(self, nbytes: int) -> None:
        leaving = []
        for tenant in self._yielding:
            if nbytes > 0 and tenant.tier == self._device and self._is_free_to_move(tenant.tensor, lazy=False):
                leaving.append(tenant)
                nbytes -= self._size(tenant)
        try:
            if leaving:
                _logger.info("%d weights give way to a large call on %s.", len(leaving), self._device)
                self._relocate(leaving, False)
        finally:
            self._note_away(self._away + leaving)
        release_cached(self._device)

    def _that_fit(self, room: int) -> list[Tenant]:
        returning = []
        for tenant in reversed(self._away):
            if self._size(tenant) <= room and self._is_free_to_move(tenant.tensor, lazy=True):
                returning.append(tenant)
                room -= self._size(tenant)
        return returning

    def _come_back(self, returning: Sequence[Tenant]) -> None:
        try:
            self._relocate(returning, True)
        finally:
            self._note_away(self._away)

    def _note_away(self, tenants: Sequence[Tenant]) -> None:
        self._away = [tenant for tenant in tenants if tenant.tier != self._device]
        self._freed = sum(map(self._size, self._away))

    def _is_free_to_move(self, tensor: torch.Tensor | None, *, lazy: bool) -> bool:
        """Not while a view, a running operator or an autograd graph refers to it: they would part ways."""
        if tensor is None or tensor._use_count() > 1 or tensor.device != torch_device(self._device):  # type: ignore[attr-defined]
            return False
        if lazy:
            return isinstance(tensor, LazyWeight) and tensor._backing.streamer is self._streamer
        # The tensor and the storage object made here are the only two that should hold the memory.
        return not isinstance(tensor, Storageless) and torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) <= 2
