"""Matrix products: how much they allocate, and how to run one on a weight that is larger than the ring."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch._ops import OpOverload

from outsize.checkpoint.layout import Layout
from outsize.checkpoint.storageless import Call, Storageless, aten


class _Product(NamedTuple):
    """Dimensions by letter, as in `einsum`. The two factors are the last arguments; `k` is summed over."""

    left: str
    right: str
    out: str
    without_bias: OpOverload


_MM = _Product("mk", "kn", "mn", aten.mm.default)
_BMM = _Product("bmk", "bkn", "bmn", aten.bmm.default)
_MV = _Product("mk", "k", "m", aten.mv.default)
PRODUCTS = {
    aten.mm.default: _MM,
    aten.addmm.default: _MM,
    aten.bmm.default: _BMM,
    aten.baddbmm.default: _BMM,
    aten.mv.default: _MV,
    aten.addmv.default: _MV,
}
# These reach a weight whole only under inference mode. They decompose into the above.
COMPOSITES = frozenset((aten.linear.default, aten.matmul.default, aten.einsum.default))


def output_bytes(call: Call) -> int:
    """0 where it is not known."""
    if call.op in PRODUCTS or call.op is aten.matmul.default:
        left, right = call.args[-2:]
        columns = right.shape[-1] if right.ndim > 1 else 1
    elif call.op is aten.linear.default:
        left, right = call.args[:2]
        columns = right.shape[0] if right.ndim > 1 else 1
    else:
        return 0
    return left.nbytes // max(left.shape[-1], 1) * columns if left.ndim else 0


def input_bytes(call: Call) -> int:
    return sum(
        tensor.numel() * tensor.element_size() for tensor in call.tensors() if not isinstance(tensor, Storageless)
    )


def can_tile(call: Call, weight: torch.Tensor) -> bool:
    if call.op not in PRODUCTS or sum(argument is weight for argument in call.args) != 1:
        return False
    return (call.args[-1] is weight or call.args[-2] is weight) and weight.is_floating_point()


def in_tiles(call: Call, weight: torch.Tensor, tiles: Iterable[tuple[int, int]]) -> torch.Tensor:
    """`tiles` are starts and lengths along the weight's outer dimension. Each tile is a lazy view, fetched in turn."""
    product = PRODUCTS[call.op]
    *bias, left, right = call.args
    # Shapes that do not match must fail as they would whole, and not be cut to fit.
    shape = call.op(*(torch.empty_like(tensor, device="meta") for tensor in call.args), **call.kwargs).shape
    letter = (product.left if left is weight else product.right)[Layout.of(weight).outer_dim]

    def cut(tensor: torch.Tensor, letters: str, tile: tuple[int, int]) -> torch.Tensor:
        return tensor.narrow(letters.index(letter), *tile) if letter in letters else tensor

    if letter in product.out:
        out = torch.empty(shape, dtype=weight.dtype, device=weight.device)
        for tile in tiles:
            biases = (cut(term.expand(shape), product.out, tile) for term in bias)
            part = call.op(*biases, cut(left, product.left, tile), cut(right, product.right, tile), **call.kwargs)
            cut(out, product.out, tile).copy_(part)
        return out

    # Partial sums are kept in float32, as the kernel itself would keep them.
    total = torch.zeros(shape, dtype=torch.promote_types(weight.dtype, torch.float32), device=weight.device)
    for tile in tiles:
        total += product.without_bias(cut(left, product.left, tile), cut(right, product.right, tile))
    total *= call.kwargs.get("alpha", 1)
    if bias and (beta := call.kwargs.get("beta", 1)):
        total.add_(bias[0], alpha=beta)
    return total.to(weight.dtype)
