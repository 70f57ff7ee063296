"""Seed the draws that the library takes from the operating system, so that tests repeat."""

import functools
import multiprocessing
import threading
from random import Random
from types import SimpleNamespace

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
