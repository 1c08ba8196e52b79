"""A matrix in 4 bits, multiplied by torch's own kernels."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from outsize.checkpoint.storageless import aten
from outsize.transfer.memory import prefer_huge_pages

# This many neighbours in a row share a scale and a zero point. The kernels also pack rows in blocks that divide it, so
# both sides are padded to a multiple, and a matrix can be packed a few rows at a time.
GROUP = 64
_LEVELS = 16
# CUDA's layout interleaves this many tiles of 16 columns.
_INNER_TILES = GROUP // 16
# Rounding makes several passes in float32, which stay in the processor's cache at this size.
_ELEMENTS_AT_ONCE = 256 * 1024


class _Kernels(NamedTuple):
    pack: Callable[[torch.Tensor], torch.Tensor]
    multiply: Callable[..., torch.Tensor]


def _pack_for_cpu(levels: torch.Tensor) -> torch.Tensor:
    return aten._convert_weight_to_int4pack_for_cpu(levels.int(), _INNER_TILES)


def _pack_for_gpu(levels: torch.Tensor) -> torch.Tensor:
    pairs = levels[:, ::2] * _LEVELS + levels[:, 1::2]
    return aten._convert_weight_to_int4pack(pairs.to(torch.uint8), _INNER_TILES)


_CPU = _Kernels(_pack_for_cpu, aten._weight_int4pack_mm_for_cpu.default)
_GPU = _Kernels(_pack_for_gpu, aten._weight_int4pack_mm.default)


def packed_bytes(shape: tuple[int, ...]) -> int:
    elements = _padded(shape[0]) * _padded(shape[1])
    return elements // 2 + elements // GROUP * 2 * torch.bfloat16.itemsize


class Int4Matrix:
    """Stands in for the weight of `functional.linear`. It is one allocation, of `packed_bytes`."""

    def __init__(self, weight: torch.Tensor) -> None:
        self.shape = weight.shape
        self._kernels = _CPU if weight.is_cpu else _GPU
        rows, columns = map(_padded, weight.shape)
        self._padding = columns - weight.shape[1]
        memory = torch.empty(packed_bytes(weight.shape), dtype=torch.uint8, device=weight.device)
        if memory.is_cpu:
            prefer_huge_pages(memory)
        levels = memory[: rows * columns // 2].view(rows, -1)
        self._grids = memory[levels.numel() :].view(torch.bfloat16).view(columns // GROUP, rows, 2)

        step = max(_ELEMENTS_AT_ONCE // columns // GROUP, 1) * GROUP
        for start in range(0, rows, step):
            part = weight[start : start + step].to(torch.float32, copy=True, memory_format=torch.contiguous_format)
            if self._padding or len(part) % GROUP:
                part = functional.pad(part, (0, self._padding, 0, -len(part) % GROUP))
            grids = _round_in_place(part.view(len(part), -1, GROUP))
            self._grids[:, start : start + step] = grids.transpose(0, 1)
            packed = self._kernels.pack(part)
            levels[start : start + step] = packed.view(torch.uint8).view(len(part), -1)
        self._levels = levels.view(packed.dtype).view(-1, *packed.shape[1:])

    def linear(self, x: torch.Tensor, bias: Any = None) -> torch.Tensor:
        # The kernels are fast in bfloat16 only.
        flat = x.reshape(-1, x.shape[-1]).bfloat16().contiguous()
        if self._padding:
            flat = functional.pad(flat, (0, self._padding))
        out = self._kernels.multiply(flat, self._levels, GROUP, self._grids)
        if out.shape[1] != self.shape[0]:
            out = out[:, : self.shape[0]].contiguous()
        out = out.view(*x.shape[:-1], self.shape[0]).to(x.dtype)
        return out if bias is None else out + bias


def _padded(size: int) -> int:
    return size + -size % GROUP


def _round_in_place(groups: torch.Tensor) -> torch.Tensor:
    """Turns values into levels, and returns each group's scale and zero point: value = (level - 8) * scale + zero."""
    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    scale = ((high - low) / (_LEVELS - 1)).clamp_(min=1e-12)
    groups.sub_(low).div_(scale).round_()
    return torch.cat([scale, low + scale * (_LEVELS // 2)], -1)
