"""What each of test_distributed.py's two processes runs. Every result is compared with one process's."""

import copy
import itertools
import shutil
import tempfile
from types import SimpleNamespace

import pytest
import torch
from torch import distributed
from torch.autograd import grad
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

from reference import random_2_4
from sparring import Banded, Sparse24, masked_linear, matmul, nn, prune


def agree(function, mesh, tensors, axes):
    """The result and the gradients, with each tensor split along its axis, or replicated for None."""
    tensors = [tensor.detach().requires_grad_(tensor.is_floating_point()) for tensor in tensors]
    sharded = [
        distribute_tensor(tensor.detach(), mesh, [Replicate() if axis is None else Shard(axis)]).requires_grad_(
            tensor.requires_grad
        )
        for tensor, axis in zip(tensors, axes, strict=True)
    ]
    want, out = function(*tensors), function(*sharded)
    got, seed = out.full_tensor(), torch.randn_like(want)
    torch.testing.assert_close(got, want)
    gradients = grad(got, [tensor for tensor in sharded if tensor.requires_grad], seed)
    wanted = grad(want, [tensor for tensor in tensors if tensor.requires_grad], seed)
    torch.testing.assert_close([gradient.full_tensor() for gradient in gradients], list(wanted))
    return out


def products(mesh):
    a, b = torch.randn(3, 5, 7), torch.randn(3, 7, 3)
    for semiring, axes in itertools.product(["log", "min_plus", "real"], itertools.product([None, 0, 1, 2], repeat=2)):
        agree(lambda a, b, semiring=semiring: matmul(a, b, semiring), mesh, (a, b), axes)
    for pair, axes, split in [
        ((a, b[0]), (0, None), 0),
        ((a[:1], b), (0, 2), 2),
        ((a[0, :1], b[0]), (0, None), 0),
        ((a, b[0, :, 0]), (1, 0), 1),
        ((a[0, 0], b), (None, 2), 1),
    ]:
        assert agree(lambda a, b: matmul(a, b, "log"), mesh, pair, axes).placements == (Shard(split),)
    for axes in [(0, 0), (1, 2)]:
        agree(lambda band, b: matmul(Banded(band, 1, 1), b, "log"), mesh, (b, b), axes)
        agree(lambda *bands: matmul(*(Banded(band, 1, 1) for band in bands), "max_plus").data, mesh, (b, b), axes)

    rows, whole = distribute_tensor(torch.zeros(2, 50), mesh, [Shard(0)]), distribute_tensor(torch.zeros(50, 40), mesh)
    drawn = matmul(rows, whole, "sample", return_indices=True)[1].full_tensor()
    assert not torch.equal(drawn[0], drawn[1])
    with pytest.raises(TypeError, match="b: expected a DTensor"):
        matmul(rows, torch.zeros(50, 2), "log")


def layers(mesh):
    x, weight, bias = torch.randn(3, 5, 9), torch.randn(7, 9), torch.randn(7)
    for mask, of_x, of_weight in itertools.product([weight > 0, weight.sin()], [None, 0, 1, 2], [None, 0, 1]):
        axes = (of_x, of_weight, of_weight, 0 if of_weight == 0 else None)
        agree(lambda *tensors: masked_linear(*tensors, "gelu"), mesh, (x, weight, mask, bias), axes)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.masked, self.gated = nn.MaskedLinear(6, 8, activation="silu"), nn.BlockSparseLinear(1, 8, 5, 4)
        self.masked.mask.bernoulli_()
        self.sparse = nn.SparseLinear(Sparse24.from_dense(torch.randn(3, 4), random_2_4(3, 4)), torch.randn(3))
        self.crf = nn.CRF(3, batch_first=True)

    def forward(self, x, index, tags):
        return self.crf(self.sparse(self.gated(self.masked(x), out_index=index)), tags, reduction="mean")


def data_parallel(mesh):
    whole, batch = Model(), (torch.randn(4, 6), torch.randint(5, (4, 3)), torch.randint(3, (4, 3)))
    replicated, sharded = DistributedDataParallel(copy.deepcopy(whole)), copy.deepcopy(whole)
    for module in [*sharded.children(), sharded]:
        fully_shard(module, mesh=mesh)
    own = [tensor.chunk(2)[mesh.get_rank()] for tensor in batch]
    for model, inputs in [(whole, batch), (replicated, own), (sharded, own)]:
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(2):
            optimizer.zero_grad()
            (-model(*inputs)).backward()
            optimizer.step()
    torch.testing.assert_close(list(replicated.parameters()), list(whole.parameters()))
    torch.testing.assert_close(
        [parameter.full_tensor() for parameter in sharded.parameters()], list(whole.parameters())
    )


def checkpoints(mesh):
    def network():
        model = torch.nn.Sequential(torch.nn.Linear(6, 7), torch.nn.Linear(7, 7))
        prune(model, 0.5)
        model[1]._origin = SimpleNamespace(is_transposed=True)  # as for a Conv1D
        for layer in model:
            layer.weight.data.masked_fill_(~layer.mask, 0.3)  # as momentum would
        return model

    whole, x, folder = network(), torch.randn(6), [tempfile.mkdtemp() if mesh.get_rank() == 0 else None]
    distributed.broadcast_object_list(folder)
    saved = fully_shard(copy.deepcopy(whole), mesh=mesh)
    full = get_model_state_dict(saved, options=StateDictOptions(full_state_dict=True))
    torch.testing.assert_close(full, dict(whole.state_dict()))
    checkpoint.save(get_model_state_dict(saved), checkpoint_id=folder[0])
    from_files, from_full = (fully_shard(network(), mesh=mesh) for _ in range(2))
    checkpoint.load(state := get_model_state_dict(from_files), checkpoint_id=folder[0])
    set_model_state_dict(from_files, state)
    set_model_state_dict(from_full, full, options=StateDictOptions(full_state_dict=True))
    torch.testing.assert_close([from_files(x), from_full(x)], [whole(x)] * 2)
    if mesh.get_rank() == 0:
        shutil.rmtree(folder[0])


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    torch.manual_seed(0)
    both = init_device_mesh("cpu", (2,))
    for check in (products, layers, data_parallel, checkpoints):
        check(both)
    distributed.barrier()
    print("2 ranks agree with one process")
    distributed.destroy_process_group()
