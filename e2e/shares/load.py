"""Keeps a GPU busy with PyTorch, as told over a socket: load.py SOCKET.

Each request is a line, and is answered with the figures since the last: steps, nanoseconds in all,
nanoseconds in steps, and the slowest step's. `run LOAD PAUSE` starts a load, with a pause in
seconds after each step; `lap` lets it go on; `stop` ends it.
"""

import collections
import importlib
import select
import socket
import sys
import time
from collections.abc import Callable
from typing import Any

torch: Any = importlib.import_module("torch")
WIDTH = 16384
Step = Callable[[], int]  # returns how many steps have finished since it was last called


def zeros(*shape: int) -> Any:
    """Zeros draw little power, so the GPU's clock, and a step's GPU time, do not vary with load."""
    return torch.zeros(shape, dtype=torch.bfloat16, device="cuda")


class Loads:
    """Each step takes about 5 ms on an H200."""

    def __init__(self) -> None:
        self.matrix, self.product = zeros(8192, 8192), zeros(8192, 8192)
        self.vector = torch.zeros(12 << 20, device="cuda")
        self.queued: collections.deque[Any] = collections.deque()
        # One layer of a 405B model, run three times. A smaller one would wait for Python.
        self.qkv, self.out = zeros(WIDTH + 2048, WIDTH), zeros(WIDTH, WIDTH)
        self.up, self.down = zeros(2 * 53248, WIDTH), zeros(WIDTH, 53248)
        self.keys, self.values = zeros(1, 8, 1024, 128), zeros(1, 8, 1024, 128)
        self.words, self.token = zeros(32000, WIDTH), 0
        self.launch(1, 1)
        self.recorded = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.recorded):
            self.launch(2, 100)

    def launch(self, large: int, small: int) -> None:
        for _ in range(large):
            torch.mm(self.matrix, self.matrix, out=self.product)
        for _ in range(small):
            self.vector.sin_()

    def gemm(self) -> int:
        self.launch(4, 0)
        torch.cuda.synchronize()
        return 1

    def small(self) -> int:
        self.launch(0, 200)
        torch.cuda.synchronize()
        return 1

    def graph(self) -> int:
        self.recorded.replay()
        torch.cuda.synchronize()
        return 1

    def queue(self) -> int:
        self.launch(4, 0)
        self.queued.append(torch.cuda.current_stream().record_event())
        finished = 0
        while self.queued and self.queued[0].query():
            self.queued.popleft()
            finished += 1
        return finished

    def decode(self) -> int:
        f = torch.nn.functional
        x = self.words[self.token].view(1, WIDTH)
        for _ in range(3):
            q, k, v = f.linear(f.rms_norm(x, (WIDTH,)), self.qkv).split([WIDTH, 1024, 1024], dim=1)
            self.keys[0, :, -1], self.values[0, :, -1] = k.view(8, 128), v.view(8, 128)
            seen = f.scaled_dot_product_attention(
                q.view(1, 128, 1, 128), self.keys, self.values, enable_gqa=True
            )
            x = x + f.linear(seen.reshape(1, WIDTH), self.out)
            gate, up = f.linear(f.rms_norm(x, (WIDTH,)), self.up).chunk(2, dim=1)
            x = x + f.linear(f.silu(gate) * up, self.down)
        self.token = int(f.linear(x, self.words).argmax())
        return 1


def run(connection: socket.socket, step: Step | None, pause: float) -> str:
    """Goes on until there is a request, and returns the figures."""
    steps = busy = slowest = 0
    start = time.monotonic_ns()
    while not select.select([connection], [], [], pause if step else None)[0] and step:
        began = time.monotonic_ns()
        steps += step()
        took = time.monotonic_ns() - began
        busy, slowest = busy + took, max(slowest, took)
    return f"{steps} {time.monotonic_ns() - start} {busy} {slowest}\n"


def main() -> None:
    loads = Loads()
    for name in ("gemm", "small", "graph", "decode") * 5:
        getattr(loads, name)()
    step: Step | None = None
    pause = 0.0
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(sys.argv[1])
        connection.sendall(b"\n")
        while True:
            figures = run(connection, step, pause)
            match connection.recv(100).decode().split():
                case ["run", name, seconds]:
                    step, pause = getattr(loads, name), float(seconds)
                case ["stop"]:
                    step = None
                    torch.cuda.synchronize()
                    loads.queued.clear()
                case []:
                    return
            connection.sendall(figures.encode())


if __name__ == "__main__":
    main()
