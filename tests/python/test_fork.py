"""The OpenMP pool, which eaves shares with PyTorch, across a fork."""

import subprocess
import sys

PROGRAM = """
import os, signal, torch, eaves

def holds_in_child(check):
    child = os.fork()
    if child == 0:
        signal.alarm(30)
        os._exit(0 if check() else 1)
    return os.waitpid(child, 0)[1] == 0

def ours():
    return eaves.dot(x, x).item() == 2**22

def both():
    return x.sum().item() == 2**22 and ours()

torch.set_num_threads(2)
x = torch.ones(2**22)
assert holds_in_child(lambda: ours() and holds_in_child(ours)), "with a pool that only PyTorch has used"
assert ours()
assert holds_in_child(lambda: both() and holds_in_child(both)), "with a pool that eaves has used"
assert x.sum() == 2**22
assert holds_in_child(both), "with a pool that PyTorch started again"
"""


def test_a_call_does_not_cost_a_child_its_threads():
    subprocess.run([sys.executable, "-c", PROGRAM], check=True)
