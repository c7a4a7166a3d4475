"""Choosing where, and how precisely, a model runs."""

import torch

from deft.errors import DeftError, require, require_choice

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "fp8": torch.bfloat16}  # of all but the rounded layers


def choose_device(name: str | torch.device | None) -> torch.device:
    """By default the accelerator, if there is one."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    try:
        device = torch.device(name or accelerator or "cpu")
    except RuntimeError as error:
        raise DeftError(f"Unknown device {name!r}. Try cpu, cuda, cuda:1 or mps.") from error
    if device.type == "cpu":
        return torch.device("cpu")
    is_present = (
        accelerator and device.type == accelerator.type and (device.index or 0) < torch.accelerator.device_count()
    )
    require(is_present, f"This machine has no device {name!r} that PyTorch can use.")
    return torch.device(device.type, device.index or 0)


def choose_dtype(name: str | None, device: torch.device) -> str:
    """By default bfloat16 on a GPU that computes in it, and float32 elsewhere."""
    name = name or ("bfloat16" if has_bfloat16(device) else "float32")
    require_choice("dtype", name, DTYPES)
    require(name != "fp8" or device.type in ("cuda", "cpu"), f"There is no fp8 on {device}.")
    return name


def staging_device(device: torch.device, dtype: str) -> torch.device:
    """Where weights are first read to. Whoever asks for fp8 may not have room on the GPU for twice its size."""
    return torch.device("cpu") if dtype == "fp8" else device


def finish(device: torch.device) -> None:
    """Wait for the work that has been queued on it."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def has_bfloat16(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
