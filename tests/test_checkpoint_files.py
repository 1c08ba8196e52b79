"""Damaged, unsafe and changing files give clear errors, and odd file systems give right results."""

import errno
import fcntl
import json
import os
import time

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from models import Net, assert_same, evict, save, twins
from safetensors.torch import load_file, save_file

import outsize
from outsize.checkpoint.folder import open_checkpoint
from outsize.checkpoint.header import DTYPES
from outsize.transfer import page_cache


def with_header(header, data=b""):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(start, stop, shape=None, dtype="U8"):
    return {"dtype": dtype, "shape": shape or [stop - start], "data_offsets": [start, stop]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"),
        (b"PK\x03\x04\x00\x00\x08\x08\x00\x00", "not a safetensors file"),
        (with_header({"a": entry(0, 4)}, b"123"), "truncated"),
        (with_header({"a": entry(0, 4)})[:20], "truncated"),
        (with_header({"a": entry(0, 4), "b": entry(2, 6)}, b"123456"), "overlaps"),
        (with_header({"a": entry(0, 4, shape=[5])}, b"1234"), "entry for 'a'"),
        (with_header({"a": entry(0, 0, shape=[0, 2**62, 2**62])}), "entry for 'a'"),
        (with_header({"a": entry(0, 4, dtype="F4")}, b"1234"), "unsupported type 'F4'"),
        (with_header([]), "not an object"),
        ((10**5).to_bytes(8, "little") + b"[" * 10**5, "not valid"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_file_is_refused_by_name(tmp_path, content, message):
    (tmp_path / "bad.safetensors").write_bytes(content)
    with pytest.raises(outsize.CheckpointError, match=rf"bad\.safetensors.*{message}"):
        outsize.load(Net(depth=0), tmp_path)


@given(st.lists(st.tuples(st.integers(0, 200), st.integers(0, 255)), min_size=1, max_size=3))
def test_a_corrupted_header_opens_or_is_refused_cleanly(tmp_path, changes):
    content = bytearray(with_header({"a": entry(0, 8, [2, 1], "F32"), "b": entry(8, 12)}, bytes(12)))
    for position, value in changes:
        content[position % len(content)] = value
    (tmp_path / "w.safetensors").write_bytes(content)
    try:
        checkpoint = open_checkpoint(tmp_path)
    except outsize.CheckpointError as error:
        assert "w.safetensors" in str(error)
    else:
        assert sum(view.read().nbytes for view in checkpoint.values()) == 12


def test_every_type_reads_as_safetensors_reads_it(tmp_path):
    state = {name: torch.randint(0, 2, (3, 16), dtype=torch.uint8).view(dtype) for name, dtype in DTYPES.items()}
    save_file(state, tmp_path / "w.safetensors")
    ours, theirs = open_checkpoint(tmp_path), load_file(tmp_path / "w.safetensors")
    assert {name: view.source.dtype for name, view in ours.items()} == {name: t.dtype for name, t in theirs.items()}
    assert all(torch.equal(ours[name].read().view(torch.uint8), theirs[name].view(torch.uint8)) for name in state)


@pytest.mark.parametrize(
    "shard", ["../outside.safetensors", "sub/../../outside.safetensors", "{root}/outside.safetensors"]
)
def test_an_index_cannot_name_a_file_outside_its_folder(tmp_path, shard):
    save_file({"a": torch.ones(1)}, tmp_path / "outside.safetensors")
    (tmp_path / "model").mkdir()
    index = {"weight_map": {"a": shard.format(root=tmp_path)}}
    (tmp_path / "model" / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(outsize.CheckpointError, match="not a file inside its folder"):
        open_checkpoint(tmp_path / "model")


def test_what_is_missing_is_named(tmp_path):
    with pytest.raises(outsize.CheckpointError, match="no safetensors file"):
        open_checkpoint(tmp_path)
    with pytest.raises(outsize.CheckpointError, match=r"nowhere.*No such file"):
        open_checkpoint(tmp_path / "nowhere")
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"a": "shard-2.safetensors"}}')
    with pytest.raises(outsize.CheckpointError, match=r"shard-2\.safetensors"):
        open_checkpoint(tmp_path)


def test_links_and_the_home_folder_are_followed(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "snapshot").mkdir()
    save_file({"a": torch.ones(2)}, tmp_path / "blob")
    (tmp_path / "snapshot" / "model.fp16.safetensors").symlink_to("../blob")
    assert open_checkpoint("~/snapshot")["a"].read().tolist() == [1, 1]


@pytest.mark.parametrize("harm", [lambda path: os.truncate(path, 1000), lambda path: save(Net(), path.parent)])
def test_a_file_that_changes_gives_an_error_and_no_wrong_number(tmp_path, target, harm):
    _, model = twins(Net, tmp_path, target, device_map="disk")
    model(target.tokens(1, 2))
    harm(tmp_path / "model.safetensors")
    with pytest.raises(outsize.CheckpointError, match="changed after"):
        model(target.tokens(1, 2))


def test_calls_work_again_once_a_vanished_file_is_back(tmp_path, target):
    plain, model = twins(Net, tmp_path, target, device_map="disk")
    tokens, path = target.tokens(1, 2), tmp_path / "model.safetensors"
    model(tokens)
    path.rename(tmp_path / "elsewhere")
    with pytest.raises(outsize.CheckpointError, match="No such file"):
        model.blocks[5](target.randn(1, 192)), model(tokens)
    (tmp_path / "elsewhere").rename(path)
    assert_same(model(tokens), plain(tokens))


def refuse(code):
    def call(*args, **kwargs):
        raise OSError(code, os.strerror(code))

    return call


@pytest.mark.parametrize("quirk", ["no direct flag", "no direct read", "no mappings", "short reads", "another owner"])
@pytest.mark.parametrize("cold", [False, True])
def test_odd_file_systems_give_the_same_numbers(tmp_path, target, monkeypatch, quirk, cold):
    preadv = os.preadv

    def no_direct_read(descriptor, *args):
        return (
            refuse(errno.EINVAL)()
            if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT
            else preadv(descriptor, *args)
        )

    owner, name, replacement = {
        "no direct flag": (fcntl, "fcntl", refuse(errno.EINVAL)),
        "no direct read": (os, "preadv", no_direct_read),
        "no mappings": (page_cache.Mapping, "of", lambda file: None),
        "short reads": (os, "preadv", lambda descriptor, views, offset: preadv(descriptor, [views[0][:9001]], offset)),
        "another owner": (os, "geteuid", lambda: 54321),
    }[quirk]
    plain, model = twins(Net, tmp_path, target, device_map="disk")
    if cold:
        evict(tmp_path / "model.safetensors")
    monkeypatch.setattr(owner, name, replacement)
    tokens = target.tokens(2, 3)
    assert_same(model(tokens), plain(tokens))


def test_cold_weights_are_read_directly_then_cached_then_mapped(tmp_path, monkeypatch):
    def build():
        return torch.nn.Sequential(*(torch.nn.Linear(1024, 1024, bias=False) for _ in range(12)))

    path = save(build(), tmp_path)
    evict(path)
    parts = [view.source.verbatim for view in open_checkpoint(path).values()]

    def cached():
        return sum(page_cache.PageCache().holds(part.file, part.offset, part.nbytes) for part in parts)

    if cached() == len(parts):
        pytest.skip("the temporary folder is in RAM")
    model, x = outsize.load(build(), path, device_map="disk"), torch.randn(1, 1024)
    expected = model(x)
    assert cached() <= 1
    deadline = time.monotonic() + 60
    while cached() < len(parts) and time.monotonic() < deadline:
        model(x)
    model(x)
    monkeypatch.setattr(os, "preadv", refuse(errno.EIO))
    assert_same(model(x), expected)
