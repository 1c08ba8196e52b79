"""Plans a model, and carries the plan out."""

import dataclasses
import logging
import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from outsize.accelerator import Device, device_key, gpu_type
from outsize.attachments import attach, detach
from outsize.checkpoint.matching import set_extra_states
from outsize.checkpoint.source import View
from outsize.checkpoint.spill import Spill
from outsize.checkpoint.storageless import Storageless
from outsize.checkpoint.stored import StoredTensor
from outsize.distributed.machine import Request, negotiate, preview
from outsize.distributed.stages import stage_of
from outsize.errors import PlanError
from outsize.integrations.guards import require_not_offloaded
from outsize.planning.activations import Activations
from outsize.planning.budget import UNLIMITED, Budget
from outsize.planning.components import Components, parts_of, plan_pipeline
from outsize.planning.devices import follow_map
from outsize.planning.inventory import Weight, owner_of, take_inventory
from outsize.planning.options import Options
from outsize.planning.plan import Plan
from outsize.planning.planner import Planner
from outsize.runtime.boundaries import find_boundaries
from outsize.runtime.draft import Draft
from outsize.runtime.kept_views import find_kept_views
from outsize.runtime.recurrent import settle_recurrent
from outsize.runtime.residency import Tenant, rebind, recipe_of
from outsize.runtime.runtime import Runtime
from outsize.transfer.memory import return_free_pages

Inventory = list[tuple[Weight, torch.Tensor]]
_logger = logging.getLogger(__name__)

# Kept beside the models, since a plain one carries nothing of ours.
_runtimes: "weakref.WeakKeyDictionary[nn.Module, Runtime]" = weakref.WeakKeyDictionary()


def runtimes_in(model: nn.Module) -> list[Runtime]:
    return list(dict.fromkeys(_runtimes[module] for module in model.modules() if module in _runtimes))


def options_of(model: nn.Module) -> Options | None:
    """What a model that is not plain was placed with."""
    conversion = vars(model).get("_apply")
    return conversion._options if isinstance(conversion, _Conversion) else None


def make_plan(
    model: nn.Module, inventory: Inventory, options: Options, *, probe: bool = True, ranks: int | None = None
) -> Plan:
    return preview(_request(model, inventory, options), probe=probe, ranks=ranks)


def _request(model: nn.Module, inventory: Inventory, options: Options) -> Request:
    weights = [weight for weight, _ in inventory]
    if not options.is_remembered:
        options.preload.require_in(model, "preload")
        if options.keep_together:
            options.keep_together.require_in(model, "keep_together")
    activations = Activations.of(model, weights)

    def plan_within(weights: Sequence[Weight], budget: Budget) -> Plan:
        planner = Planner(budget, activations, options.reserve)
        if isinstance(options.device_map, str):
            if isinstance(model, Components):
                return plan_pipeline(planner, weights, options.device_map, model.likely_busy)
            return planner.automatic(weights, options.device_map)
        names = {name for name, _ in model.named_modules(remove_duplicate=False)}
        return planner.explicit(
            weights, follow_map(weights, options.device_map, names, exact=not options.is_remembered)
        )

    request = Request(weights, options, _held_by(model, inventory), plan_within)
    if options.draft is None:
        return request
    if stage_of(model):
        raise PlanError("A model that is split into stages cannot have a draft. Leave out draft or group.")
    from outsize.integrations.drafts import with_draft

    return dataclasses.replace(request, plan_within=with_draft(model, options.draft, weights, plan_within))


def place(model: nn.Module, options: Options, stored: Mapping[int, View], dtypes: dict[int, torch.dtype]) -> None:
    """`stored` has new values and `dtypes` new types, by each tensor's `id`. Nothing changes until the plan stands."""
    require_not_offloaded(model)
    inventory = take_inventory(model, options.keep_together, options.preload, dtypes)
    inventory = [(weight, tensor) for weight, tensor in inventory if not tensor.is_meta or id(tensor) in stored]
    request, stage = _request(model, inventory, options), stage_of(model)
    unread = (_unread(tensor, stored, dtypes) for _, tensor in inventory)
    plan, seats = (stage.plan(request), {}) if stage else negotiate(request, unread)
    boundaries = find_boundaries(model, plan)
    draft = _draft_for(model, options, plan) if plan.draft else None
    _logger.info("Placing a %s:\n%s", type(model).__name__, plan)
    if (rest := set_extra_states(model, stored)) is not None:  # they may replace buffers, so the plan is made again
        return place(model, options, rest, dtypes)

    kept_views = find_kept_views(model, [tensor for _, tensor in inventory])
    origins = _release(model)
    modules = dict(model.named_modules(remove_duplicate=False))
    tenants = []
    for (weight, device, tier), (_, tensor) in zip(plan.assignments, inventory, strict=True):
        origin = _assign(tensor, stored.get(id(tensor)), dtypes.get(id(tensor), tensor.dtype)) or origins.get(
            id(tensor)
        )
        tenants.append(Tenant(weight, device, tier, weakref.ref(modules[owner_of(weight.names[0])]), origin))
    for index, seat in seats.items():
        tenants[index].seat = seat
    runtime = Runtime(plan, tenants, Spill(options.offload_dir), draft)
    _runtimes.update(dict.fromkeys(parts_of(model), runtime))
    try:
        runtime.settle([tensor for _, tensor in inventory])
    finally:
        for view in kept_views:
            view.renew()
    return_free_pages()
    for module in model.modules():
        settle_recurrent(module)

    if plan.streamed_bytes or boundaries:
        # What ranks share, one of them cannot free.
        attach(model, runtime, boundaries, turns=isinstance(options.device_map, str) and not seats)
        for part in parts_of(model):
            vars(part)["_apply"] = _Conversion(part, options, model)
    if draft:
        runtime.build_draft()


def _unread(
    tensor: torch.Tensor, stored: Mapping[int, View], dtypes: dict[int, torch.dtype]
) -> tuple[View | None, torch.dtype]:
    """The recipe of a tensor that is about to come from a checkpoint, and the type that it will have."""
    recipe = stored.get(id(tensor)) or (tensor.recipe if isinstance(tensor, StoredTensor) else None)
    return recipe, dtypes.get(id(tensor), tensor.dtype)


def _draft_for(model: nn.Module, options: Options, plan: Plan) -> Draft:
    from outsize.integrations.drafts import make_draft

    return make_draft(model, options, plan, lambda small, whole: place(small, whole, {}, {}))


def _held_by(model: nn.Module, inventory: Inventory) -> Counter[Device]:
    held: Counter[Device] = Counter()
    for _, tensor in inventory:
        if not isinstance(tensor, Storageless) and tensor.device.type in ("cpu", gpu_type()):
            held[device_key(tensor.device)] += tensor.numel() * tensor.element_size()
    for runtime in runtimes_in(model):
        held.update(runtime.bytes_beside_residents())
    return held


def _release(model: nn.Module) -> dict[int, View]:
    """Undoes any earlier placement, short of moving weights. Returns where files held each tensor, by `id`."""
    origins: dict[int, View] = {}
    for module in model.modules():
        if runtime := _runtimes.pop(module, None):
            origins |= {id(tenant.tensor): tenant.origin for tenant in runtime.tenants if tenant.origin}
            runtime.retire()
        if isinstance(vars(module).get("_apply"), _Conversion):
            del vars(module)["_apply"]
    detach(model)
    return origins


def _assign(tensor: torch.Tensor, stored: View | None, dtype: torch.dtype) -> View | None:
    """Gives a tensor its new value and type, reading nothing. Returns where a file holds it, if one does."""
    view = stored or recipe_of(tensor)
    if view is None:
        if tensor.dtype != dtype:
            rebind(tensor, tensor.detach().to(dtype))
        return None
    view = View(view.source.cast(dtype), view.layout).dense()
    if stored or tensor.dtype != dtype:
        rebind(tensor, StoredTensor.of(view))
    return view if view.source.is_on_disk else None


class _Conversion:
    """Stands in for `Module._apply`, so that `to`, `cuda`, `half` and their like plan again inside the same budget."""

    def __init__(self, model: nn.Module, options: Options, whole: nn.Module | None = None) -> None:
        self._model = weakref.ref(model)
        # The components of a pipeline share a budget, so they are placed together, and move together.
        self._siblings = weakref.WeakValueDictionary(whole.named_children() if isinstance(whole, Components) else ())
        self._options = dataclasses.replace(options, is_remembered=True)
        self._limits = options.max_memory if isinstance(options.max_memory, dict) else {}

    def __reduce__(self) -> Any:
        return _Conversion, (self._model(), self._options)

    def __call__(self, convert: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> nn.Module:
        model = self._model()
        assert model is not None
        tensors = [tensor for tensor in (*model.parameters(), *model.buffers()) if not tensor.is_meta]
        kinds = {(tensor.device, tensor.dtype) for tensor in tensors}
        probes = {(device, dtype): convert(torch.empty(0, device=device, dtype=dtype)) for device, dtype in kinds}
        moved_to = {probe.device for (device, _), probe in probes.items() if probe.device != device}
        if moved_to or any(probe.dtype != dtype for (_, dtype), probe in probes.items()):
            dtypes = {id(tensor): probes[tensor.device, tensor.dtype].dtype for tensor in tensors}
            options = self._computing_on(moved_to.pop()) if moved_to else self._options
            whole = Components(self._siblings) if self._siblings else model
            place(whole, options, {}, dtypes)
            # The limits stay, also for a device that the model has left, and while the model happens to fit.
            for part in parts_of(whole):
                successor = vars(part)["_apply"] = _Conversion(part, options, whole)
                successor._limits = self._limits | successor._limits
        return model

    def _computing_on(self, target: torch.device) -> Options:
        if target.type not in ("cpu", gpu_type()):
            raise PlanError(f"An offloaded model cannot compute on {str(target)!r}.")
        device, asked, limits = device_key(target), self._options.max_memory, self._limits
        # A device that had no limit of its own takes over that of the device that computed.
        sizes = [size for key, size in limits.items() if key != "cpu"] or list(limits.values())
        inherited = asked if isinstance(asked, int) else max(sizes, default=UNLIMITED)
        limits = {key: size for key, size in limits.items() if key == "cpu"} | {device: limits.get(device, inherited)}
        tiers = self._options.device_map
        all_on_disk = isinstance(tiers, dict) and set(tiers.values()) == {"disk"}
        return dataclasses.replace(self._options, max_memory=limits, device_map=tiers if all_on_disk else "auto")
