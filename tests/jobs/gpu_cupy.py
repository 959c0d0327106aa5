"""Heat spreads over a plate, in a kernel that CuPy compiles, with products through cuBLAS beside it.

python3 gpu_cupy.py FOLDER
"""

import cupy
import numpy
from gpu_repeats import repeat

SIDE = 1024

first = cupy.asarray(numpy.random.default_rng(0).random((SIDE, SIDE)))
spread = cupy.ElementwiseKernel(
    "raw float64 plate, int64 side",
    "float64 warmed",
    """
    const long long at = i, all = side * side;
    warmed = 0.6 * plate[at] + 0.1 * (plate[(at + 1) % all] + plate[(at + all - 1) % all]
                                      + plate[(at + side) % all] + plate[(at + all - side) % all]);
    """,
    "spread",
)


def simulate():
    plate = first
    for _ in range(64):
        plate = spread(plate, SIDE, cupy.empty_like(plate))
        yield float((plate @ first).sum()), float(plate[5, 7])
    cupy.get_default_memory_pool().free_all_blocks()


repeat(simulate)
