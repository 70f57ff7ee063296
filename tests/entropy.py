"""Seed the draws that the library takes from the operating system, so that tests repeat.

`python entropy.py script.py arguments` runs a script that way.
"""

import functools
import multiprocessing
import runpy
import sys
import threading
from random import Random
from types import SimpleNamespace

import torch

from declearn_torchdata.sampling import entropy


def seed_secret_draws(replace, seed=0):
    @functools.cache
    def stream_of(process, thread):
        return Random(f"{seed} {process} {thread}")

    def stream():  # one for each client, since they draw in no fixed order
        return stream_of(multiprocessing.current_process().name, threading.current_thread().name)

    seeded = SimpleNamespace(
        urandom=lambda size: stream().randbytes(size),
        randbits=lambda bits: stream().getrandbits(bits),
    )
    replace(entropy, "os", seeded)
    replace(entropy, "secrets", seeded)


if __name__ == "__main__":
    del sys.argv[0]
    torch.manual_seed(0)
    seed_secret_draws(setattr, seed=sys.argv[-1])
    runpy.run_path(sys.argv[0], run_name="__main__")
