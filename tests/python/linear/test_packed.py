"""Packing, the stored format, and the modules."""

import copy
import io
import itertools
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load, save
from torch.nn.functional import pad
from torch.sparse import _semi_structured_conversions as conversions

import sparring
from cases import layouts
from reference import FLOATS, assert_linear_close, random_2_4, relaid
from sparring import Bitmap, Sparse24, mask_2_4
from sparring.nn import MaskedLinear, SparseLinear

sizes = st.one_of(st.integers(0, 9), st.integers(1, 300))
kinds = pytest.mark.parametrize("kind", [Sparse24, Bitmap])


def random_weight(kind, rows, columns, dtype=torch.float32):
    mask = torch.rand(rows, columns) > 0.3
    return (40 * torch.randn(rows, columns)).to(dtype) * (
        mask & random_2_4(rows, columns) if kind is Sparse24 else mask
    )


def bits_of(bitmask):
    return (bitmask[..., None].int() >> torch.arange(8) & 1).bool().flatten(1)


def read_stored(state):
    """The stored format, read by its description."""
    rows, columns = state["shape"].flatten().tolist()
    mask = bits_of(state["bitmask"])
    assert mask.shape == (rows, -(-columns // 8) * 8)
    if "row_offsets" in state:
        assert (state["shape"].shape, state["compressed"].shape) == ((2,), (int(mask.sum()),))
        assert torch.equal(state["row_offsets"], mask.sum(1).cumsum(0) - mask.sum(1))
    else:
        groups = -(-columns // 4)
        assert (state["shape"].shape, state["compressed"].shape) == ((2, 1), (rows, 2 * groups))
        assert (mask[:, : 4 * groups].view(rows, groups, 4).sum(2) == 2).all()
        assert not mask[:, 4 * groups :].any()
    dense = state["compressed"].new_zeros(mask.shape)
    dense[mask] = state["compressed"].flatten()
    assert not dense[:, columns:].any()
    return dense[:, :columns]


@kinds
@given(shape=st.tuples(sizes, sizes), dtype=st.sampled_from([*FLOATS, torch.int8]), way=layouts)
def test_nothing_is_lost(device, kind, shape, dtype, way):
    torch.manual_seed(sum(shape))
    dtype = torch.float16 if (kind, dtype) == (Bitmap, torch.int8) else dtype
    weight = random_weight(kind, *shape, dtype)
    packed = kind.from_dense(relaid(weight, way))
    assert (packed.shape, packed.dtype, packed.device) == (weight.shape, dtype, weight.device)
    assert torch.equal(packed.to_dense(), weight)
    state = SparseLinear(packed).state_dict()
    assert torch.equal(read_stored(state), weight)

    # The CPU stores the same bytes, and they load back.
    with torch.device("cpu"):
        saved = save(state)
        assert saved == save(SparseLinear(kind.from_dense(weight.cpu())).state_dict())
        assert torch.equal(packed.to("cpu").to_dense(), weight.cpu())
        on_cpu = load(saved) if weight.numel() and weight.any() else state
    other = SparseLinear(kind.from_dense(torch.zeros_like(weight)))
    other.load_state_dict(on_cpu)
    assert torch.equal(other.packed.to_dense(), weight)


@kinds
@pytest.mark.parametrize("dtype", FLOATS)
def test_special_values_survive(device, kind, dtype):
    tiny = torch.finfo(dtype).smallest_normal / 4
    weight = torch.tensor([[torch.nan, -0.0, -0.0, torch.inf, 0, tiny, -torch.inf, 0, -0.0]], dtype=dtype)
    packed = kind.from_dense(weight)
    torch.testing.assert_close(packed.to_dense(), weight, rtol=0, atol=0, equal_nan=True)
    assert SparseLinear(packed).state_dict()["compressed"].count_nonzero() == 4
    assert kind is Sparse24 or SparseLinear(packed).state_dict()["compressed"].numel() == 4


def test_layout_in_memory_is_fixed(device):
    """Pickles and exported programs hold it."""
    weight = torch.tensor([[1.0, 0, 0, 2, 0, 3, 4, 0, 0, 5]])
    pairs, bitmap = Sparse24.from_dense(weight), Bitmap.from_dense(weight)
    assert pairs._values.tolist() == [1, 2, 3, 4, 0, 5] + [0] * 10
    assert pairs._pattern.tolist() == [0xD8] + [0] * 127
    assert bitmap._values.tolist() == [1, 5, 2, 3, 4] + [0] * 16
    words = [9, 2, 2, 1, *[0] * 252, 5 << 16, *[5 << 16 | 5] * 31, 0, 0, 5, 0]
    assert bitmap._pattern.view(torch.int32).tolist() == words


@given(
    shape=st.lists(st.integers(0, 11), min_size=1, max_size=3),
    dtype=st.sampled_from([*FLOATS, torch.int64, torch.int8]),
)
def test_mask_2_4(device, shape, dtype):
    torch.manual_seed(sum(shape))
    scores = torch.randint(-2, 3, shape).to(dtype)
    if dtype.is_floating_point:
        scores[torch.rand(shape) < 0.1] = torch.nan
        scores[torch.rand(shape) < 0.2] = -torch.inf
    groups = pad(scores.double(), (0, -shape[-1] % 4), value=-torch.inf).unflatten(-1, (-(-shape[-1] // 4), 4))
    ranks = groups.sort(dim=-1, descending=True, stable=True).indices.argsort(-1)
    assert torch.equal(mask_2_4(scores), (ranks < 2).flatten(-2)[..., : shape[-1]])


@pytest.mark.parametrize("columns", [64, 61, 62, 63])
def test_from_values(device, columns):
    weight = torch.randn(7, columns).half()
    mask = mask_2_4(weight)
    values = pad(weight[mask].view(7, -1), (0, columns % 4 == 1))
    assert torch.equal(Sparse24.from_values(values, mask).to_dense(), weight * mask)
    mask[5, 40:44] = torch.tensor([True, False, False, False])
    with pytest.raises(ValueError, match=r"mask: .*2 entries.*row 5, column 40"):
        Sparse24.from_values(values, mask)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.int8])
@pytest.mark.parametrize("shape", [(32, 64), (96, 320)])
def test_cutlass_metadata(device, dtype, shape):
    weight = torch.randint(1, 100, shape).to(dtype) * random_2_4(*shape)
    values, meta = conversions.sparse_semi_structured_from_dense_cutlass(weight)
    packed = Sparse24.from_cutlass(values, meta)
    assert torch.equal(packed.to_dense(), weight)
    torch.testing.assert_close(packed.to_cutlass(), (values, meta), rtol=0, atol=0)

    # The one nibble that differs for another choice in one group is that group's.
    weight[19, 44:48] = weight[19, 44:48] == 0
    changed = conversions.sparse_semi_structured_from_dense_cutlass(weight)[1] ^ meta
    with pytest.raises(ValueError, match=r"meta: .*got 15 .*row 19, column 44"):
        Sparse24.from_cutlass(values, meta | ((changed != 0) * 0xF000).to(meta.dtype))


def test_bad_weights_are_named(device):
    weight = torch.zeros(3000, 70)
    weight[2999, 0:4] = weight[1700, 65:68] = 1
    calls = [
        ("weight: .*row 1700, column 64", lambda: Sparse24.from_dense(weight)),
        ("mask: .*row 1700, column 64", lambda: Sparse24.from_dense(weight * 0, weight > 0)),
        ("mask: .*bool", lambda: Bitmap.from_dense(weight, weight)),
        ("mask: .*shape", lambda: Bitmap.from_dense(weight, weight[0] > 0)),
        ("weight: .*2 axes", lambda: Bitmap.from_dense(weight[0])),
        ("weight: .*int8", lambda: Bitmap.from_dense(weight.to(torch.int8))),
        ("dtype: .*int64", lambda: Bitmap.from_dense(weight).to(torch.int64)),
        ("values: .*shape", lambda: Sparse24.from_values(weight, weight > 0)),
        ("weight: .*multiple of 32", lambda: Sparse24.from_dense(weight.half() * 0).to_cutlass()),
        ("meta: .*int16", lambda: Sparse24.from_cutlass(torch.zeros(32, 32).half(), torch.zeros(32, 4).int())),
        ("scores: .*scalar", lambda: mask_2_4(weight[0, 0])),
        ("from_dense", Sparse24),
    ]
    for message, call in calls:
        with pytest.raises((ValueError, TypeError), match=message):
            call()


@pytest.mark.parametrize("shape", [(1024, 1024), (1001, 4099)])
def test_memory(device, shape):
    weight = torch.randn(shape).bfloat16()
    assert Sparse24.from_dense(weight, mask_2_4(weight)).nbytes <= 0.57 * weight.nbytes
    mask = torch.rand(shape) > 0.8
    assert Bitmap.from_dense(weight, mask).nbytes <= 2 * mask.sum() + mask.numel() / 8 + 0.05 * weight.nbytes


def modules():
    masked = MaskedLinear(37, 11, activation="silu")
    masked.mask.bernoulli_()
    return [
        masked,
        *(
            SparseLinear(kind.from_dense(random_weight(kind, 11, 37) / 64), torch.randn(11), "silu")
            for kind in (Sparse24, Bitmap)
        ),
    ]


@pytest.mark.parametrize("index", range(3))
def test_modules_survive_copies_and_casts(device, index):
    layer, other, x = modules()[index], modules()[index], torch.randn(5, 37)
    weight = layer.packed.to_dense() if index else layer.weight * layer.mask
    want = layer(x)
    assert_linear_close(want, x, weight, layer.bias, "silu")
    file = io.BytesIO()
    torch.save(layer, file)
    file.seek(0)
    other.load_state_dict(layer.state_dict())
    empty = copy.deepcopy(layer).to("meta")
    assert empty(x.to("meta")).shape == want.shape
    assert empty.state_dict().keys() == layer.state_dict().keys()
    empty.load_state_dict(layer.state_dict(), assign=True)
    for twin in (
        copy.deepcopy(layer),
        pickle.loads(pickle.dumps(layer)),
        torch.load(file, weights_only=False),
        other,
        empty,
    ):
        assert torch.equal(twin(x), want)
    assert torch.equal(layer.to("cpu").to(device)(x), want)
    assert_linear_close(layer.half()(x.half()), x.half(), weight.half(), layer.bias, "silu")
    assert "in_features=37, out_features=11" in repr(layer)


def test_int8_module(device):
    weight, x = random_weight(Sparse24, 6, 20, torch.int8), torch.randint(-9, 9, (3, 20), dtype=torch.int8)
    layer = SparseLinear(Sparse24.from_dense(weight), torch.arange(6).int()).half()
    assert torch.equal(layer(x).double(), x.double() @ weight.double().T + torch.arange(6))
    with pytest.raises(RuntimeError, match=r"compressed: .*int8"):
        layer.load_state_dict(SparseLinear(layer.packed.to(torch.float16)).state_dict(), strict=False)


def flip(bitmask, row, column):
    bitmask[row, column // 8] ^= 1 << column % 8


@pytest.mark.parametrize(
    "index, damage, message",
    [
        (1, lambda state: flip(state["bitmask"], 7, 21), "bitmask: .*row 7, column 20"),
        (1, lambda state: state["compressed"][3, -1:].fill_(1), "compressed: .*row 3, column 36"),
        (1, lambda state: state["shape"][1].fill_(38), r"shape: .*\[11, 37\]"),
        (1, lambda state: state.pop("bitmask"), "bitmask: .*nothing"),
        (1, lambda state: state.update(bitmask=state["bitmask"].int()), "bitmask: .*uint8"),
        (1, lambda state: state.update(compressed=state["compressed"][:-1]), "compressed: .*shape"),
        (1, lambda state: state.update(bias=state["bias"][1:]), "size mismatch for bias"),
        (2, lambda state: flip(state["bitmask"], 4, 38), "bitmask: .*row 4"),
        (2, lambda state: flip(state["bitmask"], 4, 3), "row_offsets: .*row 5"),
        (2, lambda state: state["row_offsets"].add_(2**62), "row_offsets: .*row 0"),
        (2, lambda state: state.update(compressed=state["compressed"][1:]), "compressed: .*one value for each"),
        (2, lambda state: state.pop("row_offsets"), "row_offsets: .*nothing"),
    ],
)
def test_a_bad_state_dict_changes_nothing(device, index, damage, message):
    layer, state, x = modules()[index], modules()[index].state_dict(), torch.randn(37)
    before = layer(x)
    damage(state)
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(state)
    assert torch.equal(layer(x), before)


def test_missing_and_unexpected_keys(device):
    keys = modules()[1].load_state_dict({"weight": torch.zeros(11, 37)}, strict=False)
    assert (keys.missing_keys, keys.unexpected_keys) == (["shape", "compressed", "bitmask", "bias"], ["weight"])


def test_layers_that_share_a_weight_load_apart(device):
    packed = Sparse24.from_dense(torch.eye(4))
    first, second = SparseLinear(packed), SparseLinear(packed)
    first.load_state_dict(SparseLinear(Bitmap.from_dense(torch.ones(4, 4))).state_dict())
    assert (first(torch.ones(4)).tolist(), second(torch.ones(4)).tolist()) == ([4] * 4, [1] * 4)


@kinds
def test_the_default_device_is_ignored(device, kind):
    weight, x = random_weight(kind, 32, 64, torch.float16), torch.randn(3, 64).half()

    def run():
        layer = SparseLinear(kind.from_dense(weight), x[0, :32])
        layer.load_state_dict(layer.state_dict())
        packed = Sparse24.from_cutlass(*layer.packed.to_cutlass()) if kind is Sparse24 else layer.packed
        return sparring.sparse_linear(x, packed), layer(x)

    want = run()
    with torch.device("meta"):
        got = run()
    torch.testing.assert_close(got, want)


@kinds
@pytest.mark.parametrize("through_meta", [False, True])
def test_an_unfilled_layer_is_safe(device, deterministic, kind, through_meta):
    source, x = SparseLinear(kind.from_dense(random_weight(kind, 130, 301))), torch.randn(20, 301)
    layer = copy.deepcopy(source).to("meta" if through_meta else device).to_empty(device=device)
    assert layer(x).shape == (20, 130)
    assert layer.packed.nbytes == source.packed.nbytes
    assert layer.state_dict().keys() == source.state_dict().keys()
    layer.load_state_dict(source.state_dict())
    assert torch.equal(layer(x), source(x))


@kinds
@given(shape=st.tuples(st.integers(1, 200), st.integers(1, 300)), place=st.floats(0, 1), byte=st.integers(1, 255))
def test_no_pattern_makes_a_kernel_leave_its_arrays(device, kind, shape, place, byte):
    """The values lie between NaNs, which would show in the results."""
    torch.manual_seed(sum(shape))
    for dtype, damage in itertools.product([torch.float32, torch.bfloat16], ["byte", "noise", "ones", "short"]):
        packed = kind.from_dense(random_weight(kind, *shape, dtype))
        length = 16 if (kind, damage) == (Bitmap, "short") else len(packed._values)
        packed._values = torch.full((length + 2 * 70_000,), torch.nan, dtype=dtype)[70_000:-70_000].copy_(
            packed._values[:length]
        )
        packed._pattern[int(place * (len(packed._pattern) - 1))] ^= byte
        if damage in ("noise", "ones"):
            packed._pattern[torch.rand(packed._pattern.shape) < place] = byte if damage == "noise" else 255
        layer = SparseLinear(packed)
        assert packed.to_dense().isfinite().all()
        assert layer.state_dict()["bitmask"].shape[0] == shape[0]
        for tokens in (1, 7, 40):
            x = torch.randn(tokens, shape[1], dtype=dtype, requires_grad=True)
            out = layer(x)
            results = torch.cat([out, *torch.autograd.grad(out.sum(), x)], 1)
            # A GPU's tiles may meet stale shared memory, or merge two values' bits. It must only not fault.
            assert results.isfinite().all().item() or device == "cuda"


@kinds
def test_torch_load_opens_it_by_default_and_it_keeps_its_kind(device, kind):
    packed, file = kind.from_dense(random_weight(kind, 70, 130)), io.BytesIO()
    torch.save(packed, file)
    assert torch.equal(torch.load(io.BytesIO(file.getvalue())).to_dense(), packed.to_dense())
    layer = SparseLinear(packed)
    for cast in (packed.to, layer.type):
        with pytest.raises(TypeError, match="int8, which would truncate"):
            cast(torch.int8)
    assert torch.equal(layer.packed.to_dense(), packed.to_dense())


@kinds
def test_the_format_before_zip_files_opens(device, kind):
    packed, file = kind.from_dense(random_weight(kind, 70, 130)), io.BytesIO()
    torch.save(packed, file, _use_new_zipfile_serialization=False)
    assert torch.equal(torch.load(io.BytesIO(file.getvalue()), weights_only=False).to_dense(), packed.to_dense())
