"""Segments and trees by their definitions, for one item in float64, and the checks that every structure must pass.

A definition takes `total`, which is `torch.logsumexp` or `torch.amax`. It sees FORBIDDEN in place of -inf.
"""

import torch
from torch.nn.functional import pad

from alignments import assert_near, gradients, in_float64
from reference import INF

FORBIDDEN = -1e7


def segments(total, emissions, transitions, durations, initial=None, final=None):
    """Each step's level is taken out of its emissions, so that the logarithms stay small and precise."""
    steps, zeros = len(emissions), torch.zeros_like(emissions[0])
    durations, starts = durations.expand(steps, -1, -1), [zeros if initial is None else initial]
    levels = torch.zeros_like(emissions[:, :1])
    for end in range(1, steps + 1):
        firsts = torch.arange(end - 1, max(end - durations.shape[1], 0) - 1, -1, device=zeros.device)
        covered = (emissions[firsts] - levels[firsts]).cumsum(0)
        ended = total(torch.stack(starts[::-1][: len(firsts)]) + covered + durations[firsts, end - 1 - firsts], 0)
        levels[end - 1] = level = ended.detach().max().clamp(min=-100)
        starts.append(total((ended - level)[:, None] + transitions, 0))
    return total(ended - level + (zeros if final is None else final), 0) + levels.sum()


def _splits(lefts, rights, width, widths, gap):
    """Each list has the cells of each width by their starts."""
    count = len(lefts[-1]) + len(lefts) - 1 - width
    return torch.stack([lefts[own][:count] + rights[width - own - gap][own + gap :] for own in widths])


def spans(total, scores):
    cells = [scores.diagonal()]
    for width in range(1, len(scores)):
        cells.append(total(_splits(cells, cells, width, range(width), 1), 0) + scores.diagonal(width))
    return cells[-1][0]


def arcs(total, scores, single_root=True):
    """The root is a word of its own, and each of its children costs so much that a single one is best."""
    cost = 1e3 * (1 + scores.detach().masked_fill(scores < FORBIDDEN / 2, 0).abs().max()) ** 0.5 * single_root
    every = pad(torch.cat([scores.diagonal()[None] - cost, scores]), (1, 0), value=FORBIDDEN)
    rights, lefts, to_rights, to_lefts = ([torch.zeros_like(every[0])] for _ in range(4))
    for width in range(1, len(every)):
        facing = total(_splits(rights, lefts, width, range(width), 1), 0)
        to_rights.append(facing + every.diagonal(width))
        to_lefts.append(facing + every.diagonal(-width))
        rights.append(total(_splits(to_rights, rights, width, range(1, width + 1), 0), 0))
        lefts.append(total(_splits(lefts, to_lefts, width, range(width), 0), 0))
    return rights[-1][0] + cost


def _totals(definition, total, scores):
    totals = definition(total, *(own.nan_to_num(0, neginf=FORBIDDEN) for own in scores))
    return totals.masked_fill(totals < FORBIDDEN / 2, -INF)


def assert_follows(module, call, definition, scores, slack=4):
    """call(function, *scores) runs one of the module's functions. definition(total, *scores) gives the totals."""
    exact, seed = in_float64(*scores), torch.linspace(-1, 2, len(scores[0]), device="cpu")
    got, want = call(module.log_partition, *scores), _totals(definition, torch.logsumexp, exact)
    assert_near(got, want, slack)
    assert_near(gradients(got, scores, seed), gradients(want, exact, seed), slack)

    marginals, direction = (
        gradients(want, exact, torch.ones_like(want), create_graph=True),
        torch.rand(scores[0].shape) - 0.5,
    )
    got = call(module.marginals, *scores)
    assert_near(got, marginals[0], slack)
    assert (got[scores[0] == -INF] == 0).all()
    assert_near(gradients(got, scores, direction), gradients(marginals[0], exact, direction), slack)

    entropies = []
    for item, total in enumerate(want):
        own = gradients(total, exact, torch.ones(()), create_graph=True)
        mean = sum((part * score.nan_to_num(0, neginf=0)).sum() for part, score in zip(own, exact, strict=True))
        entropies.append(want[item].nan_to_num(neginf=0) - mean)
    got = call(module.entropy, *scores)
    assert_near(got, torch.stack(entropies), 10 * slack)
    assert_near(gradients(got, scores, seed), gradients(torch.stack(entropies), exact, seed), 100 * slack)

    best, want = call(module.viterbi, *scores)[0], _totals(definition, torch.amax, exact)
    assert_near(best, want, slack)
    # Rounding may choose another derivation, which then scores as much.
    counts = gradients(best, scores, torch.ones_like(want))
    scored = sum(
        (own.detach().double().masked_fill(count == 0, 0) * count).sum()
        for own, count in zip(scores, counts, strict=True)
    )
    assert_near(scored.to(best.dtype), want.nan_to_num(neginf=0).sum(), 10 * slack)
