"""Reading a stored tensor's values as floats, and widening those in FP8 or MXFP4.

DeepSeek-AI, "DeepSeek-V3" (2024), https://arxiv.org/abs/2412.19437, section 3.3: FP8 by blocks
Rouhani et al., "Microscaling Data Formats" (2023), https://arxiv.org/abs/2310.10537: MXFP4
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from megatron_lite.interop.huggingface.family import Config
from megatron_lite.interop.huggingface.weight_files import StoredTensor

# Dtypes, as safetensors names them.
_FLOATS = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
}
_FP8 = {"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2}
_BYTES = {"U8": torch.uint8, "F8_E8M0": torch.uint8}  # as a scale, a byte is a power of two
_DTYPES = _FLOATS | _FP8 | _BYTES

_SCALE_ENDINGS = ("_scale_inv", "_scale")  # after an FP8 tensor's name; both multiply it
_USUAL_BLOCK = (128, 128)
_EXPONENT_BIAS = 127
_FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # the fourth bit is the sign


class StoredValues(Protocol):
    """A tensor of floats in a model's files, however it is encoded there."""

    @property
    def shape(self) -> list[int]: ...

    def read(self, expert: int | None) -> Tensor:
        """Its values, or only those at one index of its first dimension."""


def find_values(
    name: str, stored: Mapping[str, StoredTensor], config: Config
) -> StoredValues | None:
    """The tensor of this name, or None if it is absent or in no encoding that is read."""
    tensor = stored.get(name)
    if tensor is None:
        return _Mxfp4.of(stored.get(f"{name}_blocks"), stored.get(f"{name}_scales"))
    if tensor.dtype in _FLOATS:
        return Floats(tensor)
    for ending in _SCALE_ENDINGS:
        if name + ending in stored:
            return _Fp8.of(tensor, stored[name + ending], _stated_block(config))
    return None


@dataclass(frozen=True)
class Floats:
    """Plain floats, whose bytes are read as they are used."""

    tensor: StoredTensor

    @property
    def shape(self) -> list[int]:
        return self.tensor.shape

    def read(self, expert: int | None) -> Tensor:
        return _view(self.tensor, expert)


@dataclass(frozen=True)
class _Fp8:
    """FP8 matrices with a scale for each block. A block may also be a row, or the whole matrix."""

    tensor: StoredTensor  # [rows, columns], or [experts, rows, columns]
    scales: StoredTensor
    grid: list[int]  # the blocks along a matrix's rows, and along its columns
    block: list[int]  # a block's rows and columns; the last blocks may be cut short

    @classmethod
    def of(cls, tensor: StoredTensor, scales: StoredTensor, stated: Sequence[int]) -> "_Fp8 | None":
        """Pair a tensor with its scales, if they fit it. `stated` is config.json's block."""
        if tensor.dtype not in _FP8 or scales.dtype not in _FLOATS | _BYTES:
            return None
        experts = tensor.shape[:-2]
        grid = scales.shape[len(experts) :]
        if len(tensor.shape) < 2 or len(grid) > 2 or scales.shape[: len(experts)] != experts:
            return None
        grid = [*grid, 1, 1][:2]
        block = list(map(_block_length, tensor.shape[-2:], grid, stated))
        return cls(tensor, scales, grid, block) if all(block) else None

    @property
    def shape(self) -> list[int]:
        return self.tensor.shape

    def read(self, expert: int | None) -> Tensor:
        values = _view(self.tensor, expert).float()
        scales = _as_factors(_view(self.scales, expert)).reshape(self.grid)
        block_rows, block_columns = self.block
        block_of_column = torch.arange(values.shape[1]) // block_columns
        for rows, row_of_scales in zip(values.split(block_rows), scales, strict=True):
            rows *= row_of_scales[block_of_column]
        return values


@dataclass(frozen=True)
class _Mxfp4:
    """Experts' matrices in 4 bits a value, with a power of two for each block of a row.

    As in gpt-oss, they stand for a tensor [experts, in, out], and are packed along `in`.
    """

    blocks: StoredTensor  # [experts, out, blocks, bytes]; a byte's low half is the earlier value
    scales: StoredTensor  # [experts, out, blocks]

    @classmethod
    def of(cls, blocks: StoredTensor | None, scales: StoredTensor | None) -> "_Mxfp4 | None":
        """Pair blocks with their scales, if both are there and fit."""
        if blocks is None or scales is None:
            return None
        are_bytes = blocks.dtype in _BYTES and scales.dtype in _BYTES
        fit = len(blocks.shape) == 4 and blocks.shape[:-1] == scales.shape
        return cls(blocks, scales) if are_bytes and fit else None

    @property
    def shape(self) -> list[int]:
        experts, outputs, blocks, bytes_in_block = self.blocks.shape
        return [experts, 2 * blocks * bytes_in_block, outputs]

    def read(self, expert: int | None) -> Tensor:
        packed = _view(self.blocks, expert)
        codes = torch.stack([packed & 0xF, packed >> 4], -1).flatten(-2)
        magnitudes = torch.tensor(_FP4_MAGNITUDES)
        values = torch.cat([magnitudes, -magnitudes])[codes.int()]
        values *= _as_factors(_view(self.scales, expert)).unsqueeze(-1)
        return values.flatten(-2).mT


def _stated_block(config: Config) -> Sequence[int]:
    """The rows and columns of an FP8 block, by config.json."""
    match config.get("quantization_config"):
        case {"weight_block_size": [int(rows), int(columns)]} if rows > 0 and columns > 0:
            return rows, columns
    return _USUAL_BLOCK


def _block_length(length: int, blocks: int, stated: int) -> int:
    """The length of a block along one dimension, or 0 if so many blocks cannot cover it."""
    if math.ceil(length / stated) == blocks:
        return stated
    if blocks and length % blocks == 0:
        return length // blocks
    return 0


def _as_factors(scales: Tensor) -> Tensor:
    """Scales in fp32."""
    if scales.dtype == torch.uint8:
        return (scales.float() - _EXPONENT_BIAS).exp2()
    return scales.float()


def _view(stored: StoredTensor, index: int | None) -> Tensor:
    """A view of a stored tensor, or of one index of its first dimension."""
    dtype = _DTYPES[stored.dtype]
    content = torch.frombuffer(stored.borrow(), dtype=torch.uint8)
    if content.data_ptr() % dtype.itemsize:  # torch's old format aligns nothing
        content = content.clone()
    if stored.strides is None:
        values = content.view(dtype).view(stored.shape)
    else:
        values = content.view(dtype).as_strided(stored.shape, stored.strides)
    return values if index is None else values[index]
