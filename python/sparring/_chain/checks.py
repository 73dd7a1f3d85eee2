"""The checks of a chain's arguments."""

from typing import Any

import torch
from torch import Tensor

from sparring._matmul.banded import Banded
from sparring._operator.checks import check_float_tensor, float32_under_autocast
from sparring._operator.description import MaybeTensor
from sparring._structure.checks import Lengths, checked_end, checked_lengths, checked_mask, checked_score, is_1_or


def checked_chain(
    emissions: Tensor,
    transitions: Any,
    initial: MaybeTensor,
    final: MaybeTensor,
    mask: MaybeTensor,
    lengths: Lengths | None,
) -> tuple[Any, ...]:
    """The arguments of `Chain.of`. The lengths become part of the mask."""
    check_float_tensor("emissions", emissions)
    if emissions.dim() != 3:
        raise ValueError(f"emissions: expected the shape [sequences, steps, states], got {tuple(emissions.shape)}")
    emissions = float32_under_autocast(emissions)
    sequences, steps, states = emissions.shape

    is_banded = isinstance(transitions, Banded)
    stored = checked_score("transitions", transitions.data if is_banded else transitions, "emissions", emissions)
    shape = tuple(transitions.shape)
    edges = steps - 1 if steps > 0 else 0
    leads = len(shape) == 2 or (len(shape) == 4 and is_1_or(shape[0], sequences) and is_1_or(shape[1], edges))
    if not leads or shape[-2:] != (states, states):
        raise ValueError(
            f"transitions: expected the shape [states, states] = ({states}, {states}) or [sequences, steps - 1, "
            f"states, states] = ({sequences} or 1, {edges} or 1, {states}, {states}), got {shape}"
        )
    initial, final = checked_end("initial", initial, emissions), checked_end("final", final, emissions)
    if mask is not None:
        mask = checked_mask(mask, "sequences, steps", emissions)
    if lengths is not None:
        initial, mask = _with_lengths(emissions, initial, mask, lengths)
    return emissions, stored, initial, final, mask, transitions.lower if is_banded else None


def _with_lengths(emissions: Tensor, initial: MaybeTensor, mask: MaybeTensor, given: Lengths) -> tuple[Any, Tensor]:
    sequences, steps, _ = emissions.shape
    lengths, is_valid = checked_lengths(given, ("sequences", (sequences,)), (steps,), "emissions", emissions)
    lengths = lengths.unsqueeze(1)
    live = torch.arange(steps, device=emissions.device) < lengths
    live = live if mask is None else live & mask
    if is_valid:
        return initial, live
    is_bad = lengths.clamp(0, steps) != lengths
    return torch.where(is_bad, torch.nan, emissions.new_zeros(()) if initial is None else initial), live | is_bad
