"""Prunes a transformers language model, compresses it, saves it, reloads it and generates text.

    python examples/prune_model.py distilbert/distilgpt2 --pattern 2:4 --text my_text.txt

By default it calibrates on a part of the text (SparseGPT), and measures on the rest. `--method magnitude` shows what
that saves. `--method activations` shows how another ranking comes in, as `scores=`. It scores a weight by its size
times its input's (Wanda: Sun et al., 2023).
"""

import argparse
import math
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from rich.console import Console
from rich.progress import track
from rich.table import Table
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.pytorch_utils import Conv1D

import sparring
from text_files import read_text

WINDOW, PROMPT_TOKENS, NEW_TOKENS = 256, 16, 32


def prune_by_activations(model: Any, pattern: str | float, windows: list[Tensor]) -> None:
    """Wanda: a weight's score is its size times the norm of its input over some text."""
    squares: dict[str, Tensor] = {}

    def record(name: str, _layer: torch.nn.Module, inputs: tuple[Tensor]) -> None:
        squares[name] = squares.get(name, 0) + inputs[0].float().square().flatten(0, -2).sum(0)

    layers = [(name, layer) for name, layer in model.named_modules() if isinstance(layer, (torch.nn.Linear, Conv1D))]
    hooks = [layer.register_forward_pre_hook(partial(record, name)) for name, layer in layers]
    for window in track(windows, "Calibrating", console=Console(stderr=True), transient=True):
        model(window)
    for hook in hooks:
        hook.remove()

    def scores(name: str, layer: Any) -> Tensor:
        inputs = 0 if isinstance(layer, Conv1D) else 1  # the weight's axis of inputs
        sizes: Tensor = layer.weight.abs() * (squares[name].sqrt().unsqueeze(1 - inputs) if name in squares else 1)
        # Wanda compares the weights of one output. By their ranks there, each output loses the same share.
        return sizes if pattern == "2:4" else sizes.argsort(inputs).argsort(inputs)

    sparring.prune(model, pattern, scores=scores)


def perplexity(model: Any, windows: list[Tensor]) -> float:
    progress = track(windows, "Measuring perplexity", console=Console(stderr=True), transient=True)
    total = sum(float(model(window, labels=window).loss) * (window.shape[1] - 1) for window in progress)
    return math.exp(total / sum(window.shape[1] - 1 for window in windows))


def generate(model: Any, prompt: Tensor) -> tuple[Tensor, float]:
    """The new tokens, and the best of three rates in tokens a second."""
    options = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "do_sample": False, "pad_token_id": 0}
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        tokens = model.generate(prompt, attention_mask=torch.ones_like(prompt), **options)[0, prompt.shape[1] :].cpu()
        seconds.append(time.perf_counter() - start)
    return tokens, NEW_TOKENS / min(seconds)


def megabytes(model: Any) -> float:
    return float(sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))) / 1e6


def pattern_of(text: str) -> str | float:
    try:
        if text == "2:4" or 0 <= float(text) <= 1:
            return text if text == "2:4" else float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected 2:4 or a share of zeros from 0 to 1, got {text!r}")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
    parser.add_argument("--pattern", type=pattern_of, default="2:4", help="2:4, or a share of zeros such as 0.6")
    parser.add_argument("--method", choices=["calibration", "magnitude", "activations"], default="calibration")
    parser.add_argument("--text", type=Path, help="a text file to measure on (default: Python's own help texts)")
    parser.add_argument("--tokens", type=int, default=10_240, help="the most tokens of it to use")
    parser.add_argument("--out", type=Path, help="a new or empty folder to keep the compressed model in")
    parser.add_argument("--device", type=torch.device, default="cuda" if sparring.cuda_is_available() else "cpu")
    return parser.parse_args()


def read_windows(options: argparse.Namespace, text: str, tokenizer: Any, length: int) -> list[Tensor]:
    tokens = tokenizer(text[: 20 * options.tokens], return_tensors="pt", verbose=False).input_ids[:, : options.tokens]
    if tokens.shape[1] < 2 * PROMPT_TOKENS:
        raise ValueError(f"--text and --tokens: expected at least {2 * PROMPT_TOKENS} tokens, got {tokens.shape[1]}")
    windows = tokens.to(options.device).split(min(length, tokens.shape[1] // 2), 1)
    return [window for window in windows if window.shape[1] > 1]


def run(options: argparse.Namespace, folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ValueError(f"--out: expected a new or empty folder, got {folder}, which has something in it")
    text = " ".join(" ".join(topics.values()).split()) if options.text is None else read_text(options.text)
    dtype = torch.float16 if options.device.type == "cuda" else torch.float32
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model: Any = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype)
    model.to(options.device)
    windows = read_windows(
        options, text, tokenizer, min(WINDOW, getattr(model.config, "max_position_embeddings", WINDOW))
    )
    # A method that looks at text must not see the text that it is judged on.
    measured = max(len(windows) // 5, 1)
    calibration, windows = windows[measured:], windows[:measured]
    prompt = windows[0][:, :PROMPT_TOKENS]

    table, texts = Table("", "MB", "tokens/s", "perplexity", box=None), {"prompt": prompt[0]}

    def measure(name: str, subject: Any) -> None:
        texts[name], rate = generate(subject, prompt)
        table.add_row(name, f"{megabytes(subject):,.1f}", f"{rate:,.1f}", f"{perplexity(subject, windows):,.1f}")

    measure("dense", model)
    if options.method == "activations":
        prune_by_activations(model, options.pattern, calibration)
    else:
        sparring.prune(model, options.pattern, calibration=calibration if options.method == "calibration" else None)
    masked_logits = model(windows[0]).logits.float()
    print(sparring.compress(model))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)

    del model
    reloaded: Any = AutoModelForCausalLM.from_pretrained(folder)
    reloaded.to(options.device)
    measure("compressed", reloaded)
    difference = (reloaded(windows[0]).logits - masked_logits).abs().max() / masked_logits.abs().max()

    Console().print(table)
    print(f"The reloaded model's logits are the masked model's to within {difference:.1e} of the largest.")
    for name, tokens in texts.items():
        print(f"{name}: {tokenizer.decode(tokens)!r}")


def main() -> None:
    options = parse_arguments()
    try:
        with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
            run(options, options.out or Path(scratch))
    except (OSError, ValueError) as error:
        sys.exit(f"prune_model.py: {error}")


if __name__ == "__main__":
    main()
