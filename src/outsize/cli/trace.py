"""Puts a model's calls, and those of its layers, in a timeline. Without them, resident weights' work would not show."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from outsize.tracing import Timeline


@contextmanager
def trace_calls(model: nn.Module, timeline: Timeline) -> Iterator[None]:
    with ExitStack() as hooks:
        for name, module in [(type(model).__name__, model), *_layers(model)]:
            _trace(name, module, timeline, hooks)
        yield


def _layers(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        if isinstance(module, nn.ModuleList) or next(child.children(), None) is None:
            yield prefix + name, child
        else:
            yield from _layers(child, f"{prefix}{name}.")


def _trace(name: str, module: nn.Module, timeline: Timeline, hooks: ExitStack) -> None:
    spans = hooks.enter_context(ExitStack())
    # A GPU's work is in two lanes: when the host issued it, and when it ran.
    devices = {torch.device("cpu"), *(weight.device for weight in module.parameters())}

    def begin(*_: object) -> None:
        spans.close()  # after Ctrl-C, no hook says that the last call has ended
        for device in devices:
            spans.enter_context(timeline.span("compute", name, device))

    hooks.enter_context(module.register_forward_pre_hook(begin))
    hooks.enter_context(module.register_forward_hook(lambda *_: spans.close(), always_call=True))
