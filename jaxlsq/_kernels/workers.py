"""Threads for work on the host. NumPy's copies and XLA's kernels both release the interpreter lock."""

import collections
import contextlib
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

# Memory bandwidth and the interpreter lock leave little to gain from more.
MAX_WORKERS = 8
# JAX keeps these for each thread, so a worker takes them from its caller.
INHERITED = ("default_device", "transfer_guard_host_to_device", "transfer_guard_device_to_host")

_pool = ThreadPoolExecutor(MAX_WORKERS - 1, "jaxlsq")


def usable_cores() -> int:
    return os.process_cpu_count() or 1


def in_parallel[Item, Result](function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """`map`. The caller works too and waits only for work that has begun, so it finishes even if no thread helps."""
    if len(items) < 2:
        return list(map(function, items))
    results: list[Any] = [None] * len(items)
    pending = iter(range(len(items)))
    settings = {name: getattr(jax.config, f"jax_{name}") for name in INHERITED}

    def work() -> None:
        try:
            with contextlib.ExitStack() as stack:
                for name, value in settings.items():
                    stack.enter_context(getattr(jax, name)(value))
                for index in pending:
                    results[index] = function(items[index])
        finally:  # after an error or an interrupt, nothing more is begun
            collections.deque(pending, maxlen=0)

    helpers = []
    with contextlib.suppress(RuntimeError):  # the interpreter is shutting down
        for _ in range(min(usable_cores(), MAX_WORKERS, len(items)) - 1):
            helpers.append(_pool.submit(work))
    try:
        work()
    finally:
        for helper in helpers:
            if not helper.cancel():
                helper.result()
    return results
