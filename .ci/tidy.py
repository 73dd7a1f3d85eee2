"""Runs clang-tidy on every C++ and CUDA file: tidy.py BUILD_FOLDER."""

import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def flags_for(command: list[str], source: str) -> list[str]:
    """The part of a GCC or nvcc command that clang needs."""
    flags = ["-std=c++20", *(word for word in command if word.startswith(("-I", "-D", "-mavx", "-mf")))]
    flags += [f"-isystem{command[index + 1]}" for index, word in enumerate(command) if word == "-isystem"]
    if source.endswith(".cu"):
        toolkit = next(Path(word) for word in command if word.endswith("nvcc")).resolve().parent.parent
        flags += ["-xcuda", f"--cuda-path={toolkit}", "--cuda-host-only", "-Wno-unknown-cuda-version"]
        flags.append(f"-isystem{toolkit}/include/cccl")  # where CUDA 13 keeps CUB
    return flags


def tidy(source: str, flags: list[str]) -> bool:
    command = ["clang-tidy", "--quiet", f"--config-file={ROOT / '.clang-tidy'}", source, "--", *flags]
    run = subprocess.run(command, capture_output=True, text=True)
    if run.returncode:
        print(run.stdout or run.stderr, flush=True)
    return run.returncode == 0


def main() -> int:
    build = Path(sys.argv[1]).resolve()
    entries = json.loads((build / "compile_commands.json").read_text())
    folders = (build / "joined", ROOT / "src", ROOT / "tests", ROOT / "examples")
    # A file that is compiled once for each instruction set is checked for the last.
    jobs = {
        entry["file"]: flags_for(shlex.split(entry["command"]), entry["file"])
        for entry in entries
        if any(Path(entry["file"]).is_relative_to(folder) for folder in folders)
    }
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        passed = list(pool.map(tidy, jobs, jobs.values()))
    print(f"clang-tidy: {sum(passed)} of {len(passed)} files are clean")
    return 0 if passed and all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
