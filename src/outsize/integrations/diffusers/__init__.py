"""Builds diffusers' models and pipelines without reading their weights."""

from importlib.util import find_spec

from outsize.errors import OutsizeError

if find_spec("diffusers") is None:
    raise OutsizeError("This is a diffusers model, and loading it needs diffusers: install outsize[diffusers].")
