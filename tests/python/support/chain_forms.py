"""Chains on graphs, with classes, and packed, beside the padded dense chains that they stand for."""

from typing import NamedTuple

import torch

from reference import INF, NAN
from sparring import Graph


class Form(NamedTuple):
    lengths: list
    states: int
    degree: float | None = None  # of a graph
    idle: int = 0  # more states, which no path reaches, and whose arcs make the others busy
    classes: int | None = None
    is_packed: bool = False
    by_sequence: bool = False


RAGGED, LONG = [9, 0, 1, 34, 2], [5, 0, 700, 1, 70, 0, 333, 40]
FORMS = {
    "graph": Form(RAGGED, 7, 2),
    "graph_of_one_state": Form([3, 1], 1, 1),
    "graph_without_arcs": Form([1, 2], 3, 0),
    "graph_with_busy_states": Form([6, 3], 300, 4),
    "graph_beyond_the_registers": Form([4, 3], 230, 110),
    "graph_beyond_shared_memory": Form([3] + [0] * 66, 400, 190),
    "graph_for_a_cluster": Form([6], 400, 190),
    "graphs_for_clusters": Form([5, 0, 1, 2] * 5, 200, 130, by_sequence=True),
    "graph_of_many_states": Form([5, 4], 20, 3, idle=7000),
    "graphs": Form(RAGGED, 40, 3, by_sequence=True),
    "long_graph": Form([300], 9, 3),
    "large_graph": Form(RAGGED, 20, 3, idle=30_000),
    "large_graph_alone": Form([7], 20, 3, idle=30_000),
    "large_graphs": Form([4, 0, 3], 9, 3, idle=30_000, by_sequence=True),
    "classes": Form(RAGGED, 70, classes=5),
    "graph_classes": Form(RAGGED, 210, 3, classes=11, by_sequence=True),
    "packed": Form(LONG, 3, is_packed=True),
    "packed_each": Form(LONG, 5, is_packed=True, by_sequence=True, classes=4),
    "packed_block": Form([0, 800, 2], 37, is_packed=True),
    "packed_product": Form(RAGGED, 200, is_packed=True),
    "packed_grid": Form([3, 0, 1] * 6 + [7], 530, is_packed=True),
    "packed_graph": Form([9, 0, 290, 1], 12, 3, is_packed=True, classes=4),
    "packed_graphs": Form(RAGGED, 12, 3, is_packed=True, by_sequence=True),
    "packed_large_graph": Form(RAGGED, 12, 3, idle=30_000, is_packed=True),
}


class Case:
    """`leaves` are the scores. `given` and `defined` make each side's keywords of them."""

    def __init__(self, form, dtype=torch.float32, scale=1.0, forbidden=0.0):
        def scores(*sizes, share=forbidden):
            return (torch.randn(sizes) * scale).masked_fill(torch.rand(sizes) < share, -INF).to(dtype)

        self.form, sequences, states = form, len(form.lengths), form.states
        owners = (sequences,) if form.by_sequence else ()
        self.lengths = torch.tensor(form.lengths, dtype=torch.int64)
        self.mask = torch.arange(max([1, *form.lengths])) < self.lengths[:, None]
        if not form.is_packed:
            self.mask &= torch.rand(self.mask.shape) > forbidden
        self.emits = None if form.classes is None else torch.randint(form.classes, (*owners, states))
        self.places = torch.randperm(states + form.idle)[:states].sort().values
        emissions = scores(*self.mask.shape, form.classes or states, share=forbidden / 8)
        emissions = emissions[self.mask] if form.is_packed else emissions.masked_fill(~self.mask[..., None], NAN)
        self.leaves = [emissions, scores(*owners, states, states), scores(states), scores(sequences, states)]
        self.present = torch.ones(*owners, states, states, dtype=torch.bool)
        if form.degree is not None:
            self.present = torch.rand(self.present.shape) * states < form.degree
            self.present[..., 0, :] = self.present[..., -1] = form.degree > 0
            self._make_graph(dtype)

    def _make_graph(self, dtype):
        """Its first weights are the matrix's, in a random order and with padding where there is no arc."""
        states, size = self.form.states, self.form.states + self.form.idle
        self.order = torch.randperm(states * states)
        if not self.form.by_sequence:
            self.order = self.order[self.present.flatten()[self.order]]
        is_arc = self.present.flatten(-2)[..., self.order]
        source, target = self.places[self.order // states].where(is_arc, -1), self.places[self.order % states]
        idle = torch.ones(size, dtype=torch.bool).index_fill(0, self.places, False).nonzero()[:, 0]
        busy = self.places[idle.remainder(1000).log1p().long() % states]
        ends = [
            torch.cat([own.expand_as(is_arc), more.expand(*is_arc.shape[:-1], -1)], -1)
            for own, more in [(source, idle), (target, busy)]
        ]
        self.graph = Graph(*ends, torch.zeros(ends[0].shape, dtype=dtype), size)

    def _spread(self, scores, fill):
        if not self.form.idle:
            return scores
        wide = scores.new_full((*scores.shape[:-1], self.form.states + self.form.idle), fill)
        return wide.index_copy(-1, self.places, scores)

    def given(self, emissions, transitions, initial, final):
        if self.form.degree is not None:
            weight = transitions.where(self.present, NAN).flatten(-2)[..., self.order]
            transitions = self.graph.with_weight(torch.nn.functional.pad(weight, (0, self.form.idle)))
        elif self.form.by_sequence:
            transitions = transitions[:, None]
        made = {"emissions": self._spread(emissions, 0), "transitions": transitions, "emits": self.emits}
        made |= {"initial": self._spread(initial, -INF), "final": self._spread(final, -INF)}
        if self.form.is_packed:
            return made | {"offsets": torch.nn.functional.pad(self.lengths.cumsum(0), (1, 0))}
        return made | {"lengths": self.lengths, "mask": self.mask}

    def defined(self, emissions, transitions, initial, final):
        emissions, dense = self.padded(emissions.double(), 0), transitions.double().where(self.present, -INF)
        if self.emits is not None:
            emissions = emissions.gather(2, self.emits[..., None, :].expand(*self.mask.shape, -1))
        ends = {"initial": initial.double(), "final": final.double(), "mask": self.mask}
        return {"emissions": emissions, "transitions": dense[:, None] if self.form.by_sequence else dense, **ends}

    def padded(self, steps, fill):
        """With the axes [sequences, steps] first."""
        if not self.form.is_packed:
            return steps
        return steps.new_full((*self.mask.shape, *steps.shape[1:]), fill).index_put((self.mask,), steps)

    def per_state(self, result, fill):
        return self.padded(result[..., self.places] if self.form.idle else result, fill)

    def paths(self, found):
        """[sequences, steps], in the definition's states."""
        return self.padded(torch.searchsorted(self.places, found.contiguous()).where(found >= 0, -1), -1)
