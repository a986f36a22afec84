from array import array

import pytest
import torch
import torch.nn.functional as F

from plait.layers.kernels.conv import causal_conv, causal_conv_ref
from plait.layers.kernels.mamba2 import decode as ssm_decode
from plait.layers.kernels.mamba2 import prefill as ssm_scan
from plait.layers.kernels.mamba2.reference import StateSpace
from plait.layers.kernels.recurrence import tail_length
from plait.layers.kernels.ring import ring_length
from plait.layers.runtime import Runtime
from plait.scheduler.policy.plan import SequenceSlice
from plait.scheduler.worker.batch_builder import BatchBuilder
from tests.support.steps import Picking, drive, mixed_scripts, poisoned, relative_error


def random_space(heads, head_size, state_size, groups, device, **options):
    torch.manual_seed(0)
    # The strongest would overflow an exponent that is not capped.
    rates = -torch.logspace(-1, 3, heads, device=device)
    bias = torch.linspace(-9, 1, heads, device=device)[torch.randperm(heads)]
    return StateSpace(
        rates, torch.randn(heads, device=device), bias, head_size, state_size, groups, **options
    )


def random_rows(space, length, dtype):
    width = space.heads * (space.head_size + 1) + 2 * space.groups * space.state_size
    return torch.randn(length, width, device=space.A.device).to(dtype)


def recurrence(space, rows):
    """Token by token in float64. Returns the outputs and the last state."""
    xbc, dt = rows[:, : -space.heads].double(), rows[:, -space.heads :].double()
    x, b, c = (
        part.unflatten(1, (n, -1))
        for part, n in zip(space.split(xbc), (space.heads, *[space.groups] * 2), strict=True)
    )
    b, c = (part.repeat_interleave(space.heads // space.groups, 1) for part in (b, c))
    delta = F.softplus(dt + space.dt_bias).clamp(*space.dt_limit)
    state, outputs = torch.zeros((), device=rows.device), []
    for t in range(len(rows)):
        state = (delta[t] * space.A).exp()[:, None, None] * state + (delta[t, :, None] * x[t])[
            ..., None
        ] * b[t, :, None]
        outputs.append((state * c[t, :, None]).sum(-1) + space.D[:, None] * x[t])
    return torch.stack(outputs).flatten(1), state


class Layer:
    def __init__(
        self, space, dtype, slots, width=1, candidate=0, ref=False, state_dtype=torch.float32
    ):
        self.space, self.tuner, self.ref = space, Picking(candidate), ref
        length, device = tail_length(width), space.A.device
        self.states = poisoned(
            slots, space.heads, space.head_size, space.state_size, dtype=state_dtype, device=device
        )
        x_width, b_width = space.heads * space.head_size, space.groups * space.state_size
        x, b = poisoned(slots, length * (x_width + b_width), dtype=dtype, device=device).split(
            [length * x_width, length * b_width], 1
        )
        delta = poisoned(slots, length, space.heads, dtype=torch.float32, device=device)
        self.tails = ssm_decode.Tails(
            x.unflatten(1, (length, -1)), b.unflatten(1, (length, -1)), delta
        )

    def __call__(self, rows, batch):
        space = self.space
        xbc, dt = rows[:, : -space.heads].contiguous(), rows[:, -space.heads :]
        out = rows.new_full((len(rows), space.heads * space.head_size), torch.nan)
        if self.ref:
            ssm_decode.ssm_decode_ref(space, xbc, dt, self.states, self.tails, out, batch)
            ssm_scan.ssm_scan_ref(space, xbc, dt, self.states, out, batch)
            return out
        if batch.decodes:
            ssm_decode.ssm_decode(space, xbc, dt, self.states, self.tails, out, batch, self.tuner)
        if batch.extends:
            ssm_scan.ssm_scan(space, xbc, dt, self.states, out, batch, self.tuner)
        return out


def check(space, dtype, width, tolerance, layers, long=0):
    scripts, lengths = mixed_scripts(width, long=long)
    inputs = [random_rows(space, length, dtype) for length in lengths]
    expected = [recurrence(space, rows)[0] for rows in inputs]
    for options in layers:
        layer = Layer(space, dtype, 2 * len(inputs), width, **options)
        for actual, wanted in zip(
            drive(inputs, scripts, layer, width=width), expected, strict=True
        ):
            assert relative_error(actual, wanted) < tolerance, options
        assert all(buffer[1::2].isnan().all() for buffer in (layer.states, *layer.tails)), (
            "another slot was written"
        )


@pytest.mark.parametrize("width", [1, 3])
@pytest.mark.parametrize("ref", [False, True])
def test_scan_and_decode_match_the_recurrence(device, width, ref):
    check(
        random_space(4, 20, 24, 2, device),
        torch.float32,
        width,
        1e-4,
        [{"ref": ref}],
        long=200 * ref,
    )


def test_a_whole_run_in_blocks_that_straddle_heads_and_overhang_their_group(device):
    check(random_space(4, 80, 16, 2, device), torch.float32, 3, 1e-4, [{}])


@pytest.mark.parametrize("candidate", [0, 2], ids=["whole run", "token by token"])
def test_a_later_draft_that_is_not_finite_spoils_only_itself(device, candidate):
    space = random_space(3, 64, 24, 1, device)
    rows, layer = (
        random_rows(space, 22, torch.float32),
        Layer(space, torch.float32, 2, 5, candidate),
    )
    expected = recurrence(space, rows)[0]
    rows[-1, [0, space.inner]] = torch.nan  # in x and in B
    script = [
        ("extend", 11),
        ("decode", 5, 3),
        ("decode", 2, 2),
        ("decode", 3, 1),
        ("decode", 5, 5),
    ]
    (actual,) = drive([rows], [script], layer, width=5)
    assert relative_error(actual[:-1], expected[:-1]) < 1e-4
    assert actual[-1].isnan().all()


def test_heads_that_the_copy_engine_cannot_address_and_a_group_shared_among_programs(device):
    check(random_space(18, 3, 6, 1, device), torch.float32, 1, 1e-4, [{}])


@pytest.mark.parametrize("ref", [False, True])
def test_a_float16_checkpoint_stays_within_its_rounding(device, ref):
    check(
        random_space(2, 16, 16, 1, device),
        torch.float32,
        1,
        2e-3,
        [{"ref": ref, "state_dtype": torch.float16}],
    )


@pytest.mark.gpu
def test_a_float16_checkpoint_under_bfloat16_rows_at_a_real_shape(device):
    check(
        random_space(128, 64, 128, 8, device),
        torch.bfloat16,
        1,
        8e-3,
        [{"state_dtype": torch.float16}],
    )


@pytest.mark.slow
def test_heads_split_among_programs_with_a_limited_step(device):
    space = random_space(2, 40, 16, 1, device, dt_limit=(0.01, 0.1))
    check(space, torch.float32, 9, 1e-4, [{"candidate": 1}, {"ref": True}], long=100)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("heads", "head_size", "state_size", "width"),
    [
        (128, 64, 128, 1),
        (96, 80, 128, 1),
        (128, 80, 128, 5),
        (64, 64, 128, 8),
        (64, 64, 96, 1),
        (32, 64, 256, 1),
    ],
)
def test_every_candidate_at_real_shapes_repeatedly(device, heads, head_size, state_size, width):
    count = max(
        len(ssm_scan.CANDIDATES), len(ssm_decode.CANDIDATES), len(ssm_decode.TAIL_CANDIDATES)
    )
    layers = [{"candidate": index} for index in range(count)] * 3
    check(
        random_space(heads, head_size, state_size, 8, device),
        torch.bfloat16,
        width,
        8e-3,
        layers,
        long=1100,
    )


@pytest.mark.parametrize("ref", [False, True])
def test_snapshots_hold_their_position_and_survive_a_resume(device, ref):
    space = random_space(2, 16, 16, 1, device)
    rows, layer = random_rows(space, 135, torch.float32), Layer(space, torch.float32, 4, ref=ref)
    builder, pages = BatchBuilder(Runtime(device, torch.float32, 135), 2, 135), array("i", range(3))
    layer(rows[:63], builder.build([], [SequenceSlice(0, 63, 0, pages, 0)]))
    layer(
        rows[63:128],
        builder.build([], [SequenceSlice(0, 65, 63, pages, 0, snapshots=((128, 2), (64, 1)))]),
    )
    for slot, position in ((0, 128), (1, 64), (2, 128)):
        assert relative_error(layer.states[slot], recurrence(space, rows[:position])[1]) < 1e-4
    before = layer.states[1].clone()
    resumed = layer(rows[64:], builder.build([], [SequenceSlice(1, 71, 64, pages, 3, source=1)]))
    assert relative_error(resumed, recurrence(space, rows)[0][64:]) < 1e-4
    assert torch.equal(layer.states[1], before)


@pytest.mark.gpu
def test_slots_beyond_two_to_the_31st_elements(device):
    space = random_space(8, 64, 128, 2, device)
    rows, layer = random_rows(space, 80, torch.bfloat16), Layer(space, torch.bfloat16, 3)
    apart = 1 << 30
    layer.states = torch.empty(2 * apart + 65536, device=device).as_strided(
        (3, 8, 64, 128), (apart, 8192, 128, 1)
    )
    scripts = [[("extend", 1)], [("extend", 30), ("extend", 30), *[("decode", 1)] * 20]]
    assert (
        relative_error(drive([rows[:1], rows], scripts, layer)[1], recurrence(space, rows)[0])
        < 8e-3
    )


def convolved(rows, weight, bias):
    padded = F.pad(rows.double().T, (len(weight) - 1, 0))
    return F.silu(
        F.conv1d(padded[None], weight.double().T[:, None], bias.double(), groups=rows.shape[1])
    )[0].T


@pytest.mark.parametrize(
    ("taps", "width", "channels", "dtype", "tolerance"),
    [
        (4, 1, 40, torch.float32, 1e-5),
        (3, 3, 40, torch.float32, 1e-5),
        pytest.param(4, 1, 10240, torch.bfloat16, 4e-3, marks=pytest.mark.gpu),
        pytest.param(4, 5, 9728, torch.bfloat16, 4e-3, marks=pytest.mark.gpu),
    ],
)
@pytest.mark.parametrize("convolve", [causal_conv, causal_conv_ref])
def test_convolution_matches_one_pass(device, convolve, taps, width, channels, dtype, tolerance):
    scripts, lengths = mixed_scripts(width, long=500 if device.type == "cuda" else 0)
    inputs = [torch.randn(length, channels + 16, dtype=dtype, device=device) for length in lengths]
    weight, bias = torch.randn(taps + 1, channels, dtype=dtype, device=device).split(taps)
    windows = poisoned(
        2 * len(inputs), ring_length(taps, width), channels, dtype=dtype, device=device
    )
    outputs = drive(
        inputs,
        scripts,
        lambda x, batch: convolve(x[:, 16:], weight, bias[0], windows, batch),
        width=width,
    )
    for rows, actual in zip(inputs, outputs, strict=True):
        assert relative_error(actual, convolved(rows[:, 16:], weight, bias[0])) < tolerance
    assert windows[1::2].isnan().all()


@pytest.mark.parametrize("convolve", [causal_conv, causal_conv_ref])
@pytest.mark.parametrize("count", [1, 2, 3, 4])
def test_a_window_snapshot_serves_a_short_chunk(device, convolve, count):
    rows, weight, bias = (torch.randn(shape, device=device) for shape in ((70, 8), (4, 8), (8,)))
    windows = poisoned(3, 4, 8, dtype=torch.float32, device=device)
    builder, pages = BatchBuilder(Runtime(device, torch.float32, 70), 2, 70), array("i", range(2))

    def extend(start, stop, slot, **options):
        batch = builder.build([], [SequenceSlice(0, stop - start, start, pages, slot, **options)])
        return convolve(rows[start:stop], weight, bias, windows, batch)

    extend(0, 64 - count, 0)
    extend(64 - count, 66, 0, snapshots=((64, 1),))
    before = windows[1].clone()
    resumed = torch.cat([extend(64, 64 + count, 2, source=1), extend(64 + count, 70, 2)])
    assert relative_error(resumed, convolved(rows, weight, bias)[64:]) < 1e-5
    torch.testing.assert_close(windows[1], before, rtol=0, atol=0, equal_nan=True)
