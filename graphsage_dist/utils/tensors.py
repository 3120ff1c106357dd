"""Zero-copy conversion between NumPy arrays and tensors, and a linear layer that is tuned for CPUs.

NumPy has no bfloat16, so an int16 array holds the bits of a bfloat16 tensor.
"""

import math
import warnings
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

NUMPY_STORAGE_DTYPES = {torch.bfloat16: np.int16, torch.float32: np.float32}
HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
MIN_TUNED_ROW_COUNT = 1024  # a smaller input goes directly to `F.linear`
MAX_CONVOLUTION_BATCH_SIZE = 16
CHUNK_ASPECT_RATIO = 32  # the approximate number of rows for each input column, in one chunk of the weight gradient


def to_tensor(array: np.ndarray) -> Tensor:
    """Return a tensor that shares the memory of `array`. If the array is read-only, do not write to the tensor."""
    if array.flags.writeable:
        tensor = torch.from_numpy(array)
    else:
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            tensor = torch.from_numpy(array)
    return tensor.view(torch.bfloat16) if tensor.dtype == torch.int16 else tensor


def to_array(tensor: Tensor) -> np.ndarray:
    """Return `tensor` as a NumPy array, which shares its memory if it is on the CPU."""
    if tensor.dtype == torch.bfloat16:
        tensor = tensor.view(torch.int16)
    return tensor.numpy(force=True)


def apply_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `F.linear(x, weight, bias)`, by the kernel that is fastest on a CPU when `x` has many rows.

    `x` has shape (rows, inputs), `weight` (outputs, inputs), `bias` (outputs,), and the result (rows, outputs).
    """
    if x.device.type != "cpu" or len(x) < MIN_TUNED_ROW_COUNT:
        return F.linear(x, weight, bias)
    # Torch dispatches a matrix product to MKL, which does not use AVX-512 on AMD, and a 1x1 convolution to oneDNN,
    # which does. Without AVX-512 their forward passes are equally fast, and oneDNN's backward is three times slower.
    if x.dtype == torch.float32 and HAS_AVX512:
        batch_size = math.gcd(len(x), MAX_CONVOLUTION_BATCH_SIZE)
        images = x.reshape(batch_size, -1, 1, x.shape[1]).permute(0, 3, 1, 2)  # one pixel for each row
        return F.conv2d(images, weight[:, :, None, None], bias).permute(0, 2, 3, 1).reshape(len(x), -1)
    if bias is None and x.dtype == torch.bfloat16:
        return _ChunkedGradientLinear.apply(x, weight)
    return F.linear(x, weight, bias)


class _ChunkedGradientLinear(torch.autograd.Function):
    """`x @ weight.T`. The weight's gradient is summed over chunks of rows, so each thread's input fits its cache."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return F.linear(x, weight)

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor | None, Tensor]:
        x, weight = ctx.saved_tensors
        row_count, input_width = x.shape
        max_chunk_count = 1 << (row_count // (CHUNK_ASPECT_RATIO * input_width)).bit_length()
        chunk_shape = (math.gcd(row_count, max_chunk_count), -1)  # a power of two that divides the rows equally
        chunk_gradients = torch.bmm(output_gradient.unflatten(0, chunk_shape).mT, x.unflatten(0, chunk_shape))
        input_gradient = output_gradient @ weight if ctx.needs_input_grad[0] else None
        return input_gradient, chunk_gradients.sum(0)
