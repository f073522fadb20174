import re
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from megatron_lite.interop.huggingface.stored_values import Floats
from megatron_lite.interop.huggingface.weight_files import map_tensors


def resident_kilobytes():
    return int(re.findall(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[0])


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_file_does_not_stay_in_memory_once_read_and_can_be_read_again(tmp_path):
    path = tmp_path / "model.safetensors"
    save_file({str(n): torch.full([2**20 + 1], float(n)) for n in range(16)}, path)
    tensors = map_tensors(path)
    before = resident_kilobytes()
    for name, tensor in [*tensors.items()] * 2:
        assert Floats(tensor).read(None).aminmax() == (int(name), int(name))
    assert resident_kilobytes() - before < path.stat().st_size / 1024 / 4
