"""An edit of an offloaded weight lasts, or is refused. It is never dropped, and never reaches the checkpoint."""

import copy

import pytest
import torch
from models import WIDTH, Block, Net, assert_same, offloaded, twins
from torch import nn

import outsize

EDITS = {
    "in place": lambda net: net.weight.detach().mul_(2),
    "through data": lambda net: net.weight.data.zero_(),
    "by assignment": lambda net: setattr(net.weight, "data", net.weight.data.flip(0) / 2),
    "of a view": lambda net: net.weight.detach().T[0].fill_(1),
    "from itself": lambda net: net.weight.data[:5].add_(net.weight.data[5:10]),
    "as out": lambda net: torch.neg(torch.ones_like(net.bias), out=net.bias.detach()),
    "in a list": lambda net: torch._foreach_add_([net.weight.detach(), net.bias.detach()], 1),
    "from a state dict": lambda net: net.load_state_dict({name: 3 * value for name, value in net.state_dict().items()}),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_an_edit_lasts_and_reaches_neither_the_checkpoint_nor_a_copy(tmp_path, target, placement, edit):
    plain, model = twins(Net, tmp_path, target, **placement)
    stored, tokens, lazy = (tmp_path / "model.safetensors").read_bytes(), target.tokens(2, 3), offloaded(model)
    twin, before = copy.deepcopy(model), model(tokens)
    for net in (plain, model):
        for block in net.blocks:
            edit(block.up)
    assert offloaded(model) == lazy
    assert_same((model(tokens), twin(tokens)), (plain(tokens), before))
    assert_same(outsize.dispatch(model, device_map="cpu").state_dict(), plain.state_dict())
    assert (tmp_path / "model.safetensors").read_bytes() == stored


@pytest.mark.parametrize("foreach", [False, True])
def test_optimizer_steps_give_the_plain_models_weights(tmp_path, target, foreach):
    if foreach and target.kind == "sim":
        pytest.skip("the simulated device has no foreach kernels")
    plain, model = twins(lambda: nn.Sequential(Block(), Block()), tmp_path, target, device_map="disk")
    x = target.randn(4, WIDTH)
    for net in (plain, model):
        optimizer = torch.optim.AdamW(net.parameters(), lr=0.01, foreach=foreach)
        for _ in range(2):
            net(x).square().mean().backward()
            optimizer.step(), optimizer.zero_grad()
    assert_same(model.state_dict(), plain.state_dict())
    assert len(list((tmp_path / "cache").rglob("*.bin"))) == len(model.state_dict())


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(WIDTH))
        self.register_buffer("seen", torch.zeros(2000, WIDTH))

    def forward(self, x):
        self.seen[: len(x)] += x
        self.weight.data.mul_(2)
        return self.seen.sum(0) * self.weight


@pytest.mark.parametrize("preload", [[], [Counting]])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_forward_may_edit_its_weights_and_buffers(tmp_path, target, preload, mode):
    plain, model = twins(Counting, tmp_path, target, device_map="disk", preload=preload)
    x = target.randn(3, WIDTH)
    with mode():
        assert_same([model(x) for _ in range(3)], [plain(x) for _ in range(3)])
    assert offloaded(model) == ["weight", "seen"]


class Clamped(nn.Linear):
    def forward(self, x):
        self.weight.data = self.weight.data.clamp(-0.01, 0.01)
        return super().forward(x)


def test_edits_through_data_leave_gradients_whole(tmp_path, target):
    plain, model = twins(lambda: Clamped(WIDTH, WIDTH), tmp_path, target, device_map="disk")
    x = target.randn(3, WIDTH).requires_grad_()
    for net in (plain, model):
        loss = net(x).sum() + net(2 * x).sum()
        net.weight.data.mul_(2)
        loss.backward()
    assert_same((model.weight, model.weight.grad), (plain.weight, plain.weight.grad))


def test_what_cannot_be_done_is_refused_and_changes_nothing(tmp_path, target):
    plain, model = twins(lambda: nn.Linear(1000, 1000), tmp_path, target, device_map="disk")
    earlier = model.weight.detach()
    with pytest.raises(outsize.OutsizeError, match="cannot reshape"):
        earlier.t_()
    with pytest.raises(outsize.OutsizeError, match=r"cannot be assigned to \.data"):
        plain.weight.data = model.weight.data
    outsize.dispatch(model, max_memory=target.limits(1_000_000, host=1_000_000), reserve=0)
    with pytest.raises(outsize.OutsizeError, match="before the weight moved"):
        earlier.zero_()
    with pytest.raises(outsize.BudgetError, match=r"'weight' \(4MB\) is larger than the staging"):
        model.weight.data.zero_()
    assert_same(model.state_dict(), plain.state_dict())
