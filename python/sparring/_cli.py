"""The `sparring` command."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from sparring._bench.run import FAMILIES, run_benchmarks
from sparring._operator import native


def _cuda_path(index: int) -> str:
    if (reason := native.why_no_cuda(index)) is not None:
        return f"none: {reason}"
    return f"{native.describe('cuda_path', index)} ({torch.cuda.get_device_name(index)})"


def describe_build() -> dict[str, str]:
    architectures = native.describe("cuda_architectures")
    path = ", ".join(map(_cuda_path, range(max(torch.cuda.device_count() if architectures else 0, 1))))
    return {
        "version": native.describe("version"),
        "PyTorch": torch.__version__,
        "CPU instruction set": native.describe("cpu_isa"),
        "CPU sets available": native.describe("available_cpu_isas"),
        "CPU threads": str(torch.get_num_threads()),
        "CUDA path": path,
        "CUDA kernels built": architectures or "none",
        "C++ package": str(native.LIBRARY.parent.parent),
    }


def _family(name: str) -> str:
    if name not in FAMILIES:
        raise argparse.ArgumentTypeError(f"expected one of {', '.join(FAMILIES)}, got {name!r}")
    return name


def _device(name: str) -> torch.device:
    kind, _, index = name.partition(":")
    if kind not in ("cpu", "cuda") or (index and not index.isdigit()):
        raise argparse.ArgumentTypeError(f"expected cpu, cuda or cuda:N, got {name!r}")
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise argparse.ArgumentTypeError(f"got {name!r}, but PyTorch sees {torch.cuda.device_count()} GPUs")
    return torch.device(name)


def _output_file(name: str) -> Path:
    path = Path(name)
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"expected a file in a folder that exists, got {name!r}")
    return path


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="sparring", description="Exact, fast semiring products and sparse layers.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="show the version, the paths in use and what the build holds")
    bench = commands.add_parser("bench", help="check each result, then time it beside the fastest PyTorch way")
    bench.add_argument(
        "families", nargs="*", type=_family, metavar="FAMILY", help=f"{', '.join(FAMILIES)} (default: all)"
    )
    bench.add_argument(
        "--device", type=_device, metavar="D", help="cpu, cuda or cuda:N (default: a GPU, if one is usable)"
    )
    bench.add_argument("--json", type=_output_file, metavar="FILE", help="also write the results here")
    bench.add_argument(
        "--plot", type=_output_file, metavar="FILE", help="also draw the results here (needs matplotlib)"
    )
    bench.add_argument("--match", default="", metavar="TEXT", help="only cases whose name and shape contain this")
    bench.add_argument(
        "--peers", choices=["all", "eager", "none"], default="all", help="'all' adds torch.compile, which takes minutes"
    )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    try:
        build = describe_build()
        if options.command == "info":
            for name, value in build.items():
                print(f"{name + ':':<21}{value}")
            return 0
        device = options.device or torch.device("cuda" if native.cuda_is_available() else "cpu")
        return run_benchmarks(
            options.families or list(FAMILIES), device, options.match, options.peers, build, options.json, options.plot
        )
    except (ValueError, RuntimeError, OSError) as error:
        print(f"sparring: {error}", file=sys.stderr)
        return 1
