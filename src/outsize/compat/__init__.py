"""Accelerate's big-model functions, by their names and signatures. docs/migration.md lists the differences."""

from outsize.compat.dispatching import (
    cpu_offload,
    disk_offload,
    dispatch_model,
    load_checkpoint_and_dispatch,
    load_checkpoint_in_model,
)
from outsize.compat.maps import compute_module_sizes, get_balanced_memory, get_max_memory, infer_auto_device_map
from outsize.compat.tensors import align_module_device, init_empty_weights, init_on_device, set_module_tensor_to_device
from outsize.compat.whole_models import cpu_offload_with_hook

__all__ = [
    "align_module_device",
    "compute_module_sizes",
    "cpu_offload",
    "cpu_offload_with_hook",
    "disk_offload",
    "dispatch_model",
    "get_balanced_memory",
    "get_max_memory",
    "infer_auto_device_map",
    "init_empty_weights",
    "init_on_device",
    "load_checkpoint_and_dispatch",
    "load_checkpoint_in_model",
    "set_module_tensor_to_device",
]
