"""Where a tensor's elements lie in its storage."""

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

import torch


class Layout(NamedTuple):
    """Shape, strides and offset, all counted in elements."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int = 0

    @staticmethod
    def of(tensor: torch.Tensor) -> "Layout":
        return Layout(tensor.shape, tensor.stride(), tensor.storage_offset())  # type: ignore[arg-type]

    @staticmethod
    def contiguous(shape: tuple[int, ...]) -> "Layout":
        return Layout(shape, tuple(prod(max(size, 1) for size in shape[dim + 1 :]) for dim in range(len(shape))))

    @property
    def numel(self) -> int:
        return prod(self.shape)

    @property
    def extent(self) -> int:
        """The distance from the first element to just past the last."""
        if 0 in self.shape:
            return 0
        return 1 + sum((size - 1) * step for size, step in zip(self.shape, self.stride, strict=True))

    @property
    def is_contiguous(self) -> bool:
        return self.numel == 0 or self._is_packed(list(reversed(range(len(self.shape)))))

    @property
    def is_dense(self) -> bool:
        """Whether the elements fill their extent exactly once, in any order of dimensions."""
        return self.numel == 0 or self._is_packed(sorted(range(len(self.shape)), key=self.stride.__getitem__))

    @property
    def outer_dim(self) -> int:
        """The dimension along which a cut gives the most compact pieces."""
        return max(range(len(self.shape)), key=lambda dim: self.stride[dim] if self.shape[dim] > 1 else -1)

    def _is_packed(self, dims_inside_out: list[int]) -> bool:
        expected = 1
        for dim in dims_inside_out:
            if self.shape[dim] != 1 and self.stride[dim] != expected:
                return False
            expected *= self.shape[dim]
        return True

    def narrow(self, dim: int, start: int, length: int) -> "Layout":
        shape = (*self.shape[:dim], length, *self.shape[dim + 1 :])
        return Layout(shape, self.stride, self.offset + start * self.stride[dim])

    def row(self, index: int) -> "Layout":
        return Layout(self.shape[1:], self.stride[1:], self.offset + index * self.stride[0])

    def in_order_of(self, other: "Layout") -> "Layout":
        """With the dimensions permuted so that `other`, which is dense and has this shape, would be contiguous."""
        dims = sorted(range(len(self.shape)), key=other.stride.__getitem__, reverse=True)
        return Layout(tuple(self.shape[dim] for dim in dims), tuple(self.stride[dim] for dim in dims), self.offset)

    def cuts(self, limit: int) -> Iterator[tuple[int, int]]:
        """Starts and lengths along `outer_dim` of even pieces with an extent of at most `limit`, if a cut can do so."""
        dim = self.outer_dim
        size = self.shape[dim]
        longest = max(1, 1 + (limit - self.narrow(dim, 0, 1).extent) // max(self.stride[dim], 1))
        length = -(-size // -(-size // longest))
        return ((start, min(length, size - start)) for start in range(0, size, length))

    def over(self, elements: torch.Tensor) -> torch.Tensor:
        """This layout, laid over a flat tensor."""
        return elements.as_strided(self.shape, self.stride, elements.storage_offset() + self.offset)

    def at(self, offset: int) -> "Layout":
        return Layout(self.shape, self.stride, offset)
