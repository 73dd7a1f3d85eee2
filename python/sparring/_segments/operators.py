"""The description of a semi-Markov model, and the checks of its arguments."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Self

from sparring._operator.checks import check_axes, check_float_tensor, check_shape, float32_under_autocast
from sparring._operator.description import MaybeTensor
from sparring._structure.checks import Lengths, checked_end, checked_lengths, checked_score, is_1_or
from sparring._structure.description import Items, Kernels, MaybeItems, Structure, offsets_of
from sparring._structure.functions import Functions


def checked_segments(
    emissions: Tensor,
    transitions: Tensor,
    durations: Tensor,
    initial: MaybeTensor,
    final: MaybeTensor,
    lengths: Lengths | None,
) -> tuple[Any, ...]:
    """The arguments of `Segments.of`."""
    check_float_tensor("emissions", emissions)
    check_axes("emissions", emissions, "sequences, steps, labels")
    sequences, steps, labels = emissions.shape
    transitions = checked_score("transitions", transitions, "emissions", emissions)
    check_shape("transitions", transitions, ("labels, labels", (labels, labels)))
    durations = checked_score("durations", durations, "emissions", emissions)
    shape = tuple(durations.shape)
    leads = len(shape) == 2 or (len(shape) == 4 and is_1_or(shape[0], sequences) and is_1_or(shape[1], steps))
    if not leads or shape[-1] != labels:
        raise ValueError(
            f"durations: expected the shape [K, labels] = (K, {labels}) or [sequences, steps, K, labels] = "
            f"({sequences} or 1, {steps} or 1, K, {labels}), got {shape}"
        )
    ends = checked_end("initial", initial, emissions, "labels"), checked_end("final", final, emissions, "labels")
    if lengths is not None:
        lengths, _ = checked_lengths(lengths, ("sequences", (sequences,)), (steps,), "emissions", emissions)
    return float32_under_autocast(emissions), transitions, durations, *ends, lengths


@dataclass(eq=False)
class Segments(Structure):
    emissions: Items
    transitions: Items  # [B, S, S]
    durations: Items  # [B, T or 1, K, S]
    initial: MaybeItems  # [B, S]
    final: MaybeItems
    lengths: MaybeItems

    NAME = "segments"
    SCORES = ("emissions", "transitions", "durations", "initial", "final")
    DERIVATION = ("labels", "starts")
    KERNELS = Kernels.named("segments")

    @classmethod
    def of(cls, *arguments: Any) -> Self:
        emissions, transitions, durations, initial, final, lengths = arguments
        sequences, _, labels = emissions.shape
        durations = durations.expand(sequences, 1 if durations.dim() == 2 else -1, -1, -1)
        initial, final = (None if end is None else end.expand(sequences, labels) for end in (initial, final))
        return cls(emissions, transitions.expand(sequences, labels, labels), durations, initial, final, lengths)

    def first_without_offsets(self) -> Tensor:
        return self.emissions - offsets_of(self.emissions, 2)

    def empty_messages(self) -> Tensor:
        """As `chart_size` in src/core/segments/model.h."""
        sequences, steps, labels = self.emissions.shape
        return self.emissions.new_empty(sequences, 1 + steps * (1 + 6 * labels))

    def empty_derivations(self, *count: int) -> tuple[Tensor, ...]:
        sequences, steps, _ = self.emissions.shape
        shape = (sequences, *count, steps)
        return self.emissions.new_empty(shape, dtype=torch.int64), self.emissions.new_empty(shape, dtype=torch.bool)


SEGMENTS = Functions(Segments)
