"""Puts a model's calls, and those of its layers, in a timeline. Without them, resident weights' work would not show."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import nn

from outsize.tracing import Timeline


@contextmanager
def trace_calls(model: nn.Module, timeline: Timeline) -> Iterator[None]:
    under_way: dict[str, ExitStack] = {}  # the innermost last

    def end(name: str, *_: object) -> None:
        """Ends the calls inside it first, since Perfetto drops spans that do not nest."""
        while name in under_way:
            under_way.popitem()[1].close()

    def begin(name: str, devices: set[torch.device], *_: object) -> None:
        end(name)  # after Ctrl-C, no hook says that the last call has ended
        under_way[name] = spans = ExitStack()
        for device in devices:
            spans.enter_context(timeline.span("compute", name, device))

    with ExitStack() as hooks:
        for name, module in [(type(model).__name__, model), *_layers(model)]:
            # A GPU's work is in two lanes: when the host issued it, and when it ran.
            devices = {torch.device("cpu"), *(weight.device for weight in module.parameters())}
            hooks.enter_context(module.register_forward_pre_hook(partial(begin, name, devices)))
            hooks.enter_context(module.register_forward_hook(partial(end, name), always_call=True))
            hooks.callback(end, name)
        yield


def _layers(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        if isinstance(module, nn.ModuleList) or next(child.children(), None) is None:
            yield prefix + name, child
        else:
            yield from _layers(child, f"{prefix}{name}.")
