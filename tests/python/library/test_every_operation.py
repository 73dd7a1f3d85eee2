"""What holds for all operations alike."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.autograd import grad
from torch.utils._python_dispatch import TorchDispatchMode

from cases import layouts
from layers import Layer
from operations import OPERATIONS
from reference import FLOATS, assert_exact, assert_linear_close, assert_same, relaid
from sparring import Banded, chain, matmul, nn

each = pytest.mark.parametrize("name", OPERATIONS)
SIZES = (5, 9, 12)


@settings(max_examples=500)
@given(
    name=st.sampled_from(list(OPERATIONS)),
    sizes=st.tuples(st.integers(1, 70), st.integers(1, 90), st.integers(1, 70)),
    dtype=st.sampled_from(FLOATS),
    data=st.data(),
)
def test_against_the_definitions(device, name, sizes, dtype, data):
    torch.manual_seed(data.draw(st.integers(0, 99)))
    operation = OPERATIONS[name](*sizes, dtype)
    inputs = []
    for place, tensor in enumerate(operation.inputs):
        for value in data.draw(st.lists(st.sampled_from(operation.specials.get(place, [0.0])), max_size=3)):
            tensor.view(-1)[torch.randint(tensor.numel(), ())] = value
        inputs.append(relaid(tensor, data.draw(layouts)))
    got, want = operation.ours(*inputs), operation.definition(*(tensor.double() for tensor in inputs))
    assert got.dtype == (torch.promote_types(dtype, torch.float32) if operation.is_total else dtype)
    if name == "multiplied" and dtype.itemsize == 2:  # the masked weight may or may not be rounded
        torch.testing.assert_close(got.double(), want, rtol=0.02, atol=0.03, equal_nan=True)
    elif name == "experts" and dtype.itemsize == 2:  # each of its stages is rounded
        torch.testing.assert_close(got.double(), want, rtol=0, atol=3 * torch.finfo(dtype).eps * (1 + want.abs().max()))
    else:
        assert_exact(got, want)


def step(operation, inputs=None, function=None):
    """The result and the gradients. Those of a draw are left out."""
    inputs = [tensor.detach().requires_grad_() for tensor in inputs or operation.inputs]
    out = (function or operation.ours)(*inputs)
    seed = torch.arange(out.numel(), device=out.device).view(out.shape) % 3
    return out.detach(), *grad(out, inputs, seed.to(out.dtype))


def assert_same_step(name, got, want):
    kept = 1 if name.endswith("sample") else None
    torch.testing.assert_close(got[:kept], want[:kept])


@each
def test_from_several_threads(device, name):
    operations = [OPERATIONS[name](*sizes, torch.float32) for sizes in [SIZES, (40, 6, 70)] * 2]
    wanted = [step(operation) for operation in operations]
    with ThreadPoolExecutor(4) as pool:
        for got, want in zip(pool.map(step, operations * 3), wanted * 3, strict=True):
            assert_same_step(name, got, want)


@pytest.mark.gpu
@each
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_on_a_side_stream_and_in_a_graph(name, dtype, deterministic):
    with torch.device("cuda"):
        operation = OPERATIONS[name](300, 8, 72, dtype)
    later, stream = [tensor.flip(0) for tensor in operation.inputs], torch.cuda.Stream()
    want = step(operation, later)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**7)  # work on any other stream would read the copies before they are made
        got = step(operation, [tensor.clone() for tensor in later])
    stream.synchronize()
    assert_same_step(name, got, want)
    torch.use_deterministic_algorithms(name != "viterbi")  # PyTorch's repeatable scatter cannot be captured
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        got = step(operation)
    for tensor, new in zip(operation.inputs, later, strict=True):
        tensor.copy_(new)
    graph.replay()
    assert_same_step(name, got, want)


@pytest.mark.glue
def test_under_inductor_with_dynamic_shapes(device):
    operations = {name: make(*SIZES, torch.float32) for name, make in OPERATIONS.items()}

    def everything(inputs):
        return [operation.ours(*own) for operation, own in zip(operations.values(), inputs, strict=True)]

    torch.compiler.reset()
    inputs = [[tensor.requires_grad_() for tensor in operation.inputs] for operation in operations.values()]
    results = []
    for function in (torch.compile(everything, fullgraph=True, dynamic=True), everything):
        outs = function(inputs)
        gradients = iter(grad(sum(out.sin().sum() for out in outs), [tensor for own in inputs for tensor in own]))
        results.append([[out, *(next(gradients) for _ in own)] for out, own in zip(outs, inputs, strict=True)])
    for name, got, want in zip(operations, *results, strict=True):
        assert_same_step(name, got, want)


@pytest.mark.glue
@each
def test_exported_and_under_autocast(device, name):
    operation = OPERATIONS[name](*SIZES, torch.float32)

    class Wrapper(torch.nn.Module):
        def forward(self, *inputs):
            return operation.ours(*inputs)

    exported = torch.export.export(Wrapper(), tuple(operation.inputs)).module()
    assert_same_step(name, step(operation, function=exported), step(operation))
    rounded = [tensor.bfloat16() for tensor in operation.inputs]
    with torch.autocast(device, torch.bfloat16):
        out = operation.ours(*rounded)
    assert out.dtype == (torch.bfloat16 if operation.is_linear else torch.float32)
    tolerance = 0.04 if operation.is_linear else 1e-5
    want = operation.ours(*(tensor.float() for tensor in rounded))
    torch.testing.assert_close(out.float(), want, rtol=tolerance, atol=tolerance)


@pytest.mark.glue
@each
def test_mapped_over_an_empty_axis(device, name):
    operation = OPERATIONS[name](*SIZES, torch.float32)
    none = [tensor.new_empty(0, *tensor.shape) for tensor in operation.inputs]

    def loss(*inputs):
        out = operation.ours(*inputs)
        return out.sum(), out

    mapped = torch.vmap(torch.func.grad(loss, tuple(range(len(none))), has_aux=True), randomness="same")
    gradients, out = mapped(*none)
    assert [tensor.shape for tensor in (out, *gradients)] == [(0, *tensor.shape) for tensor in step(operation)]


@pytest.mark.glue
@each
def test_every_operator_that_a_step_calls_passes_opcheck(device, name):
    calls = {}

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
            if op.namespace == "sparring":
                calls[op] = [value.detach() if isinstance(value, torch.Tensor) else value for value in arguments]
            return op(*arguments, **(keywords or {}))

    operation = OPERATIONS[name](*SIZES, torch.float32)
    with Recorder():
        step(operation)
    assert calls
    for op, arguments in calls.items():
        torch.library.opcheck(op, tuple(arguments), test_utils=("test_schema", "test_faketensor"))


@pytest.mark.glue
@pytest.mark.parametrize(
    "make, name",
    [
        (lambda size: nn.MaskedLinear(3, size), "out_features"),
        (lambda size: nn.BlockSparseLinear(2, size, 2, 3), "in_size"),
        (nn.CRF, "num_tags"),
    ],
)
@pytest.mark.parametrize("size, error", [(-1, ValueError), (2.0, TypeError), ("2", TypeError)])
def test_a_module_names_a_bad_size(make, name, size, error):
    with pytest.raises(error, match=f"{name}: expected"):
        make(size)


_TOO_LARGE = """
import resource, sys, torch, sparring
from sparring import Banded, block_sparse_linear, chain, masked_linear, matmul

torch.set_default_device(sys.argv[1])
if sys.argv[1] == "cpu":
    resource.setrlimit(resource.RLIMIT_AS, (2**38, 2**38))  # whatever the system's overcommit
one = lambda *shape: torch.ones(()).expand(shape)
calls = [
    lambda n: matmul(one(n, 1), one(1, n), "log"),
    lambda n: matmul(Banded(one(n, 1), 0, 0), one(n, n), "max_plus"),
    lambda n: masked_linear(one(n, 1), one(n, 1), one(n, 1)),
    lambda n: block_sparse_linear(one(n, 1), one(1, 1, n, 1)),
    lambda n: chain.log_partition(one(1, 2, n), one(n, n)),  # its result is small, and its scratch memory is not
]
for call in calls:
    want = call(3)
    try:
        call(2**20)
    except torch.OutOfMemoryError as error:
        assert " out of memory." in str(error), error
        assert torch.equal(call(3), want)
        print("recovered")
"""


@pytest.mark.glue
def test_an_allocation_that_cannot_be_met_raises_and_the_next_call_works(device):
    run = subprocess.run([sys.executable, "-c", _TOO_LARGE, device], capture_output=True, text=True)
    assert run.stdout.split() == ["recovered"] * 5, run.stderr


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["banded", "sparse24", "bitmap", "selected", "chain"])
def test_more_than_2_to_the_31_elements(family):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 40e9:
        pytest.skip("needs 40 GB")
    with torch.device("cuda"):
        if family == "banded":
            data = torch.randn(70_000, 4096, 4)
            out = matmul(Banded(data, 1, 2), Banded(data[..., [0, 1, 2, 3, 0]], 2, 2), "max_plus").data
            assert_same(
                out[-1], matmul(Banded(data[-1], 1, 2), Banded(data[-1][:, [0, 1, 2, 3, 0]], 2, 2), "max_plus").data
            )
        elif family == "chain":
            emissions, transitions = torch.randn(70_000, 1000, 31), torch.randn(31, 31)
            out = chain.marginals(emissions, transitions)
            assert_same(out[-2:], chain.marginals(emissions[-2:], transitions))
        else:
            layer, x = Layer(family, 40_000, 64, torch.bfloat16), torch.randn(54_000, 64).bfloat16()
            out = layer(x)
            assert_linear_close(out[-5:], x[-5:], layer.dense)
    assert out.numel() > 2**31
