"""What transformers and its neighbours look for on a model that is spread over devices."""

from torch import nn

from outsize.accelerator import torch_device
from outsize.integrations.llm_compressor import expect_llm_compressor
from outsize.integrations.peft import expect_peft
from outsize.integrations.resizing import watch_resizing
from outsize.integrations.saving import take_over_save_pretrained
from outsize.planning.plan import Plan


class _NoHook:
    """With a device map, `generate` adds an Accelerate hook to an encoder unless it finds one to set this flag on."""

    io_same_device = True

    def detach_hook(self, module: nn.Module) -> None:
        """Accelerate's `remove_hook_from_module` calls this."""


def entry_points(model: nn.Module) -> list[nn.Module]:
    """The modules that are called from outside: `generate` runs an encoder by itself."""
    has_encoder = getattr(getattr(model, "config", None), "is_encoder_decoder", False) and hasattr(model, "get_encoder")
    return list(dict.fromkeys([model, model.get_encoder()])) if has_encoder else [model]  # type: ignore[operator]


def mark(model: nn.Module, plan: Plan) -> None:
    """Without a map, `pipeline` would move the model and `Trainer` would replicate it.

    Its values are only devices that compute: on "cpu" or "disk" as text, peft would offload the model once more.
    """
    take_over_save_pretrained()
    watch_resizing(model)
    expect_peft()
    if hasattr(model, "_no_split_modules"):
        expect_llm_compressor()
        devices = {assignment.device: assignment.weight.names[0] for assignment in reversed(plan.assignments)}
        home = plan.assignments[0].device
        others = {name: torch_device(device) for device, name in devices.items() if device != home}
        vars(model)["hf_device_map"] = {"": torch_device(home), **others}
        for encoder in entry_points(model)[1:]:
            vars(encoder)["_hf_hook"] = _NoHook()


def unmark(module: nn.Module) -> None:
    vars(module).pop("hf_device_map", None)
    if isinstance(vars(module).get("_hf_hook"), _NoHook):
        del vars(module)["_hf_hook"]
