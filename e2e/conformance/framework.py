"""Runs one framework inside a fence, a step at a time: framework.py NAME SOCKET."""

import importlib
import socket
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

PIECE = 64 << 20
SIDE = 512


@dataclass
class Framework:
    total: Callable[[], int]
    ones: Callable[[tuple[int, ...]], Any]  # float32, on the GPU, finished
    is_out_of_memory: Callable[[Exception], bool]


def load_torch() -> Framework:
    torch = importlib.import_module("torch")
    return Framework(
        total=lambda: torch.cuda.get_device_properties(0).total_memory,
        ones=lambda shape: torch.ones(shape, device="cuda"),
        is_out_of_memory=lambda error: isinstance(error, torch.OutOfMemoryError),
    )


def load_cupy() -> Framework:
    cupy = importlib.import_module("cupy")
    return Framework(
        total=lambda: cupy.cuda.Device().mem_info[1],
        ones=lambda shape: cupy.ones(shape, dtype="float32"),
        is_out_of_memory=lambda error: isinstance(error, cupy.cuda.memory.OutOfMemoryError),
    )


def load_jax() -> Framework:
    jax = importlib.import_module("jax")
    ctypes = importlib.import_module("ctypes")

    def total() -> int:
        # JAX shows only its own allocator's size, which it works out from this call.
        jax.devices("gpu")
        size = ctypes.c_size_t()
        ctypes.CDLL("libcuda.so.1").cuDeviceTotalMem_v2(ctypes.byref(size), 0)
        return int(size.value)

    return Framework(
        total=total,
        ones=lambda shape: jax.numpy.ones(shape, dtype="float32").block_until_ready(),
        is_out_of_memory=lambda error: "RESOURCE_EXHAUSTED" in str(error),
    )


def fill(framework: Framework, held: list[Any]) -> int:
    try:
        while True:
            held.append(framework.ones((PIECE // 4,)))
    except Exception as error:
        if not framework.is_out_of_memory(error):
            raise
    return len(held) * PIECE


def compute(framework: Framework, held: list[Any]) -> str:
    del held[len(held) // 2 :]
    matrix = framework.ones((SIDE, SIDE))
    # Every kernel runs the first time too: loading one later would need memory that is all taken.
    pieces = [*held, framework.ones((PIECE // 4,))]
    right = float((matrix @ matrix).max()) == SIDE and all(float(t.min()) == 1 for t in pieces)
    return "right" if right else "wrong"


def main() -> None:
    name, path = sys.argv[1:]
    framework = {"torch": load_torch, "cupy": load_cupy, "jax": load_jax}[name]()
    held: list[Any] = []
    steps: dict[str, Callable[[], object]] = {
        "total": framework.total,
        "fill": lambda: fill(framework, held),
        "compute": lambda: compute(framework, held),
    }
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(path)
        connection.sendall(b"\n")
        for line in connection.makefile():
            connection.sendall(f"{steps[line.strip()]()}\n".encode())


if __name__ == "__main__":
    main()
