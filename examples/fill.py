"""Allocates GPU memory until the driver refuses. Needs only libcuda.so.1."""

import ctypes
import sys

MIB = 1 << 20
PIECE = 256 * MIB

cuda = ctypes.CDLL("libcuda.so.1")


def name_of(status: int) -> str:
    name = ctypes.c_char_p()
    cuda.cuGetErrorName(status, ctypes.byref(name))
    return (name.value or b"an unknown error").decode()


def check(status: int) -> None:
    if status != 0:
        sys.exit(name_of(status))


context, address = ctypes.c_void_p(), ctypes.c_uint64()
free, total = ctypes.c_size_t(), ctypes.c_size_t()
check(cuda.cuInit(0))
check(cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0))
check(cuda.cuCtxSetCurrent(context))
check(cuda.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total)))
print(f"card: {total.value // MIB} MiB, {free.value // MIB} MiB free")

got = 0
while (status := cuda.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(PIECE))) == 0:
    got += PIECE
print(f"got {got // MIB} MiB, then {name_of(status)}")
