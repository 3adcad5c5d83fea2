"""A tensor's file gives back every bit, with or without its zeros."""

from typing import get_args

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from peat_lightning.recording.encoding import save_values
from peat_lightning.recording.format import DtypeName
from peat_lightning.recording.tensors import DamagedTensor, TensorFiles, checksum, describe, stored_bytes


def as_bytes(tensor):
    return tensor.flatten().view(torch.uint8).numpy().tobytes()


def random_bits(shape, dtype, zeros, seed=0):
    """Any bit pattern, NaNs of every payload among them."""
    generator = torch.Generator().manual_seed(seed)
    size = torch.Size(shape).numel()
    raw = torch.randint(1, 2 if dtype == torch.bool else 256, (size, dtype.itemsize), generator=generator)
    raw[torch.rand(size, generator=generator) < zeros] = 0
    return raw.to(torch.uint8).view(dtype).reshape(shape)


def store(tensor, folder):
    entry = describe(tensor, checksum(tensor), rank=0)
    path = folder / entry.file
    path.parent.mkdir(parents=True, exist_ok=True)
    assert save_values(tensor, path) == path.stat().st_size <= stored_bytes(entry)
    return entry, path


@pytest.mark.parametrize("dtype", get_args(DtypeName))
@given(
    shape=st.sampled_from([(), (0, 3), (4095,), (4096,), (3, 1367), (2**16,), (7, 3, 9973)]),
    zeros=st.sampled_from([0, 0.39, 0.41, 0.5, 0.999, 1]),
    seed=st.integers(0, 99),
)
def test_every_bit_comes_back(tmp_path_factory, dtype, shape, zeros, seed):
    tensor, folder = random_bits(shape, getattr(torch, dtype), zeros, seed), tmp_path_factory.getbasetemp()
    entry, path = store(tensor, folder)
    restored = TensorFiles(folder).read(entry)
    assert (restored.dtype, restored.shape, as_bytes(restored)) == (tensor.dtype, shape, as_bytes(tensor))
    path.unlink()


def test_negative_zeros_keep_their_sign(tmp_path):
    tensor = torch.tensor([0.0, -0.0, 0.0, 1.0]).repeat(2000)
    entry, path = store(tensor, tmp_path)
    assert len(load_file(path)["values"]) == 4000
    assert torch.equal(TensorFiles(tmp_path).read(entry).signbit(), tensor.signbit())


def test_a_relus_output_takes_about_half_its_size_and_opens_as_documented(tmp_path):
    tensor = torch.randn(5, 7, 3001, generator=torch.Generator().manual_seed(0)).relu()
    _, path = store(tensor, tmp_path)
    assert path.stat().st_size == pytest.approx(tensor.nbytes * (1 / 2 + 1 / 32), rel=0.01)
    stored, restored = load_file(path), torch.zeros(tensor.numel())
    restored[np.unpackbits(stored["mask"].numpy(), count=tensor.numel()).astype(bool)] = stored["values"]
    assert torch.equal(restored.view(tensor.shape), tensor)


@pytest.mark.parametrize("dtype", get_args(DtypeName))
def test_a_whole_tensors_file_is_what_safetensors_writes(tmp_path, dtype):
    tensor = random_bits((9, 500), getattr(torch, dtype), zeros=0.1)
    save_file({"tensor": tensor}, tmp_path / "theirs")
    assert store(tensor, tmp_path)[1].read_bytes() == (tmp_path / "theirs").read_bytes()


DAMAGE = {
    "no mask": lambda values, mask: {"values": values},
    "a short mask": lambda values, mask: {"values": values, "mask": mask[:-1]},
    "a mask of floats": lambda values, mask: {"values": values, "mask": mask.float()},
    "a shifted mask": lambda values, mask: {"values": values, "mask": mask.roll(1)},
    "a value too few": lambda values, mask: {"values": values[:-1], "mask": mask},
    "values of another dtype": lambda values, mask: {"values": values.half(), "mask": mask},
    "values of no known dtype": lambda values, mask: {"values": values.to(torch.float8_e4m3fn), "mask": mask},
    "another value": lambda values, mask: {"values": values.roll(1), "mask": mask},
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_to_a_file_without_zeros_is_named(tmp_path, damage):
    entry, path = store(random_bits((100, 80), torch.float32, zeros=0.6), tmp_path)
    save_file(DAMAGE[damage](**{key: part.clone() for key, part in load_file(path).items()}), path)
    with pytest.raises(DamagedTensor, match=path.name):
        TensorFiles(tmp_path).read(entry)
