"""Keep a caller's settings for mixed precision from spoiling a private step."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import backends


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """Multiply float32 as such: with no autocast, TF32 or bfloat16, and term by term.

    cuDNN may convolve by a Fourier or Winograd transform, whose rounding the terms do not bound.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch._C._DisableAutocast())
        stack.callback(torch._C._set_cudnn_enabled, torch._C._get_cudnn_enabled())
        torch._C._set_cudnn_enabled(False)
        mkldnn: Any = backends.mkldnn
        if hasattr(mkldnn, "matmul"):  # from torch 2.9
            for kernels in (backends.cuda.matmul, mkldnn.matmul, mkldnn.conv):
                if (before := kernels.fp32_precision) not in ("none", "ieee"):
                    stack.callback(_put_back, kernels, before)
                    kernels.fp32_precision = "ieee"
        else:
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        yield


def _put_back(kernels: Any, precision: str) -> None:
    kernels.fp32_precision = "none"  # a setting that was inherited stays so
    if kernels.fp32_precision != precision:
        kernels.fp32_precision = precision


@contextlib.contextmanager
def fresh_casts() -> Iterator[None]:
    """Autocast keeps its copies of the weights until it ends, which may be many updates later."""
    before = torch.is_autocast_cache_enabled()
    torch.clear_autocast_cache()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(before)
        torch.clear_autocast_cache()
