"""The commands and their options."""

from typing import Annotated, Any

import typer

import outsize
from outsize.cli.terminal import errors_as_messages, print_output
from outsize.errors import OutsizeError

app = typer.Typer(
    help="Run a PyTorch model that does not fit in memory.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Model = Annotated[str, typer.Argument(metavar="MODEL", help="A name on the Hugging Face Hub, or a folder.")]
MaxMemory = Annotated[
    list[str] | None,
    typer.Option(
        metavar="SIZE",
        help="One size, such as 1GB, or DEVICE=SIZE once per device, such as 0=8GB and cpu=20GB.",
        show_default="what is free",
    ),
]
DeviceMap = Annotated[
    list[str] | None,
    typer.Option(
        metavar="MAP",
        help="auto, balanced, balanced_low_0, sequential, one device, or MODULE=DEVICE once per module.",
        show_default="auto",
    ),
]
Reserve = Annotated[
    str | None,
    typer.Option(
        metavar="SIZE", help="The part of the budget kept for activations and the KV cache.", show_default="estimated"
    ),
]
Dtype = Annotated[
    str | None, typer.Option(help="The type to compute in, such as bfloat16.", show_default="the checkpoint's")
]
Revision = Annotated[str | None, typer.Option(help="A branch, tag or commit on the Hub.")]


@app.command()
def run(
    model: Model,
    prompt: Annotated[str, typer.Option(help="The text to answer or continue.")],
    max_memory: MaxMemory = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The most tokens to generate.")] = 128,
    dtype: Dtype = None,
    device_map: DeviceMap = None,
    reserve: Reserve = None,
    revision: Revision = None,
) -> None:
    """Generate text greedily, then report the speed and the memory used."""
    with errors_as_messages():
        loaded = outsize.from_pretrained(model, **_options(max_memory, device_map, reserve, dtype, revision))
        # This imports transformers. Where that is missing, the call above has already said how to install it.
        from outsize.cli.generation import stream_reply

        stream_reply(loaded, prompt, name=model, revision=revision, max_new_tokens=max_new_tokens)


@app.command()
def plan(
    model: Model,
    max_memory: MaxMemory = None,
    dtype: Dtype = None,
    device_map: DeviceMap = None,
    reserve: Reserve = None,
    revision: Revision = None,
) -> None:
    """Show where the weights would go, without downloading them."""
    with errors_as_messages():
        print_output(str(outsize.plan(model, **_options(max_memory, device_map, reserve, dtype, revision))))


def _options(
    max_memory: list[str] | None,
    device_map: list[str] | None,
    reserve: str | None,
    dtype: str | None,
    revision: str | None,
) -> dict[str, Any]:
    """Return the options that were given, leaving their defaults and their checks to the library."""
    options = {
        "max_memory": _one_or_pairs(max_memory, "--max-memory", "DEVICE=SIZE"),
        "device_map": _one_or_pairs(device_map, "--device-map", "MODULE=DEVICE"),
        "reserve": reserve,
        "dtype": dtype,
        "revision": revision,
    }
    return {name: value for name, value in options.items() if value is not None}


def _one_or_pairs(entries: list[str] | None, option: str, pair_form: str) -> str | dict[str, str] | None:
    if not entries:
        return None
    if len(entries) == 1 and "=" not in entries[0]:
        return entries[0]
    pairs = {}
    for entry in entries:
        key, equals, value = (part.strip() for part in entry.partition("="))
        if not equals:
            raise OutsizeError(f'{option} is repeated, so write each as {pair_form}, not "{entry}".')
        if key in pairs:
            raise OutsizeError(f'{option} names "{key}" twice. Keep one of them.')
        pairs[key] = value
    return pairs
