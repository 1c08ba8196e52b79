"""The hook on a router whose experts are offloaded."""

from typing import Any

import torch
from torch import nn

from outsize.planning.experts import Bank
from outsize.runtime.hooks import Hook
from outsize.runtime.routing import Routing
from outsize.uncompiled import uncompiled


class RouterHook(Hook):
    def __init__(self, routing: Routing | None = None, bank: Bank | None = None) -> None:
        self._routing = routing
        self._bank = bank

    def __reduce__(self) -> Any:
        return RouterHook, ()  # a copy of the model has weights of its own

    def attach(self, module: nn.Module) -> None:
        module.register_forward_hook(self.after, always_call=True)

    @uncompiled
    def after(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        if not torch.compiler.is_compiling() and self._routing and self._bank:
            self._routing.observe(self._bank, args, output)
