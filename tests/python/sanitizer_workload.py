"""Runs every CUDA kernel once, without the references, for compute-sanitizer: see docs/architecture.md.

Arguments name the shapes to run; the default is all.
"""

import sys

import torch
from torch.autograd import grad

from reference import INF, KERNEL_SHAPES, operands, relaid
from sparring import matmul


def differentiate_twice(a, b, semiring):
    a, b = a.detach().requires_grad_(), b.detach().requires_grad_()
    out = matmul(a, b, semiring)
    first = grad(out, (a, b), (torch.rand_like(out) < 0.5).to(out.dtype), create_graph=semiring == "log")
    if semiring == "log":
        grad(first, (a, b), [torch.ones_like(x) for x in first])


def run_dense(shape):
    variants = [("plain", torch.float32, 16), ("transposed", torch.float64, 300), ("unaligned", torch.float16, 60)]
    for layout, dtype, scale in variants:
        a, b = (relaid(x, layout) for x in operands(shape, dtype, scale))
        a[0, 0] = -INF
        matmul(a, b, "min_plus")
        for semiring in ("log", "max_times", "sample"):
            differentiate_twice(a, b, semiring)


if __name__ == "__main__":
    torch.manual_seed(0)
    with torch.device("cuda"):
        for name in sys.argv[1:] or KERNEL_SHAPES:
            run_dense(KERNEL_SHAPES[name])
    torch.cuda.synchronize()
