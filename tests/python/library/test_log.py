"""SPARRING_LOG."""

import os
import re
import subprocess
import sys

import pytest

PROGRAM = """
import sys, torch, sparring
from sparring import chain, matmul
torch.set_default_device(sys.argv[1])
a, b = torch.zeros(256, 256), torch.zeros(256, 256)
matmul(a, b, "log")
# In a quarter of the rows, the maxima of a and b lie far apart and do not meet.
a[:64, 1:], b[0] = -1000, -1000
matmul(a, b, "log")
matmul(a, b, "max_plus")
chain.log_partition(torch.zeros(2, 5, 3), torch.zeros(3, 3))
sparring.masked_linear(a, b, b == 0)
sparring.block_sparse_linear(a, b[None, None])
"""


def lines_of(device, setting):
    environment = {**os.environ, "SPARRING_LOG": setting}
    run = subprocess.run([sys.executable, "-c", PROGRAM, device], env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return [line for line in run.stderr.splitlines() if line.startswith("sparring: ")]


def test_each_call_names_its_kernel_and_its_slow_share(device):
    pattern = rf"sparring: (\w+) .* on {device}.*: (.+); slower path: ([\d.]+)% of outputs"
    calls = [re.fullmatch(pattern, line).groups() for line in lines_of(device, "1")]
    assert [call[0] for call in calls] == ["matmul"] * 3 + ["log_partition", "linear", "block_linear"]
    assert all(call[1] != "elementwise" for call in calls)
    assert [float(call[2]) for call in calls] == [0, 25, 0, 0, 0, 0]


@pytest.mark.glue
def test_zero_turns_it_off():
    assert lines_of("cpu", "0") == []
