"""Published models stream under a budget, and give what transformers' own loader gives."""

from importlib.util import find_spec

import pytest
import torch
from architectures import load_plain, outputs
from models import assert_same, offloaded

import outsize

pytestmark = pytest.mark.hub
needs_timm = pytest.mark.skipif(not find_spec("timm"), reason="its backbone comes from timm")


def text():
    return {"input_ids": torch.randint(1000, 5000, (2, 8)), "attention_mask": torch.ones(2, 8, dtype=torch.long)}


def translation():
    return text() | {"decoder_input_ids": torch.randint(1000, 5000, (2, 3))}


def speech():
    return {"input_features": torch.randn(1, 80, 3000), "decoder_input_ids": torch.randint(1000, 5000, (1, 3))}


def images():
    return {"pixel_values": torch.randn(2, 3, 224, 224)}


# Each budget leaves room for the output head in one piece: cut into tiles, it would agree only to rounding.
@pytest.mark.parametrize(
    ("name", "max_memory", "make_inputs", "options"),
    [
        ("openai-community/gpt2", "350MB", text, {}),
        ("google-t5/t5-small", "180MB", translation, {}),
        ("google-bert/bert-base-uncased", "300MB", text, {}),
        ("openai/whisper-tiny", "230MB", speech, {"reserve": "100MB"}),
        ("google/vit-base-patch16-224", "200MB", images, {}),
        pytest.param("facebook/detr-resnet-50", "140MB", images, {"reserve": "60MB"}, marks=needs_timm),
        ("ibm-granite/granite-3.1-1b-a400m-instruct", "1GB", text, {}),
    ],
)
def test_a_real_model_streams_and_gives_the_plain_outputs(monkeypatch, name, max_memory, make_inputs, options):
    monkeypatch.delenv("XDG_CACHE_HOME")
    model = outsize.from_pretrained(name, max_memory=max_memory, **options)
    plain, inputs = load_plain(type(model), name), make_inputs()
    assert offloaded(model)
    with torch.no_grad():
        assert_same(outputs(model, inputs), outputs(plain, inputs))
    if model.can_generate():
        inputs.pop("decoder_input_ids", None)
        assert_same(model.generate(**inputs, max_new_tokens=3), plain.generate(**inputs, max_new_tokens=3))
