"""What every backend must compute. A subclass supplies the `kernels` fixture.

References are torch in float64. Buffers start at odd addresses and hold guard values between their rows.
"""

import itertools
import random
from dataclasses import asdict

import pytest
import torch

from tests.csrc.block_contract import BlockContract
from zfx.runtime.kernels import Adam8Rule, AdamRule, SgdRule, Table, codes
from zfx.runtime.kernels.compiled import TILE

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
LENGTHS = (0, 1, 7, 37, 300, TILE + 21)
RULES = (
    AdamRule(weight_decay=0.1, decoupled=True),
    AdamRule(beta1=0.3, beta2=0.5, eps=1e-3, weight_decay=0.1, amsgrad=True, maximize=True),
    AdamRule(beta1=0.0, beta2=0.99999),
    SgdRule(),
    SgdRule(momentum=0.9, dampening=0.2, weight_decay=0.1),
    SgdRule(momentum=0.8, nesterov=True, maximize=True),
)


class Case:
    """Rows of LENGTHS. Each column has its own gaps or, with `together`, all share offsets and an alignment."""

    def __init__(self, kernels, columns, together, seed=0):
        self.device, self.together = kernels.device, together
        self.random, self.generator = random.Random(seed), torch.Generator().manual_seed(seed)
        starts = [self.starts() for _ in range(columns)]
        self.rows = list(zip(LENGTHS, *(starts[:1] * columns if together else starts), strict=True))
        self.size = (max(row[0] + max(row[1:]) for row in self.rows) // 8 + 1) * 8

    def starts(self):
        ends = itertools.accumulate(length + self.random.randrange(1, 9) for length in LENGTHS)
        return [end - length for end, length in zip(ends, LENGTHS, strict=True)]

    def buffer(self, dtype, copies=1):
        skipped = 3 if self.together else self.random.randrange(8)
        values = torch.randn(skipped + copies * self.size, generator=self.generator)
        return values.to(self.device, dtype)[skipped:]

    def scalars(self, *values):
        return torch.tensor(values, dtype=torch.float32, device=self.device)

    def index(self, column):
        return torch.cat([torch.arange(row[column], row[column] + row[0]) for row in self.rows]).to(self.device)

    def assert_guards_kept(self, column, tensor, before):
        outside = torch.ones(self.size, dtype=torch.bool, device=self.device).index_fill_(0, self.index(column), False)
        assert torch.equal(tensor[outside], before[outside])


def torch_optimizer(rule, parameters, lr):
    options = asdict(rule)
    if isinstance(rule, SgdRule):
        return torch.optim.SGD(parameters, lr, **options)
    kind = torch.optim.AdamW if options.pop("decoupled") else torch.optim.Adam
    return kind(parameters, lr, (options.pop("beta1"), options.pop("beta2")), **options)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def every_16_bit_pattern(dtype, device):
    return torch.arange(-(2**15), 2**15, device=device).to(torch.int16).view(dtype)


class Coded:
    """A master and 8-bit moments. Each row has a step count of its own."""

    def __init__(self, kernels, rows, master):
        self.kernels, self.rows, self.master = kernels, rows, master
        self.table = Table([(n, at, at, at, slot, moment, 1000 * slot) for slot, (n, at, moment) in enumerate(rows)])
        size = max(n + moment for n, _, moment in rows)
        self.codes = [master.new_zeros(size + 3, dtype=torch.uint8)[3:] for _ in range(2)]
        self.floors = [master.new_zeros(size // 256 + len(rows), dtype=torch.int16) for _ in range(2)]
        self.weight, self.steps = master.new_zeros(len(master) + 3).bfloat16()[3:], master.new_zeros(len(rows))

    def step(self, grad, rule=Adam8Rule(), skip=0):  # noqa: B008
        state = {"master": self.master, "grad": grad, "moments": self.codes, "floors": self.floors}
        scalars = {"lr": self.master.new_tensor([0.125]), "control": self.master.new_tensor([0.5, 2, skip])}
        self.kernels.update(rule, self.table, **state, **scalars, weight=self.weight, steps=self.steps.add_(1 - skip))

    def moment(self, k):
        return torch.cat([
            codes.decode(self.codes[k][at : at + n], codes.floors_of(self.floors[k], slot, at, at + n), at % 256, not k)
            for slot, (n, _, at) in enumerate(self.rows)
        ])  # fmt: skip


alignments = pytest.mark.parametrize("together", [True, False], ids=["aligned-together", "misaligned"])


class Contract(BlockContract):
    @alignments
    @pytest.mark.parametrize(("read", "written"), list(itertools.product(FLOATS, FLOATS)), ids=str)
    def test_combine(self, kernels, read, written, together):
        case = Case(kernels, 2, together)
        source, target, norm = case.buffer(read), case.buffer(written), case.scalars(-1)
        for count, add in ((0, False), (1, False), (3, True)):
            parts, before = case.buffer(read, count).view(count, case.size), target.clone()
            options = {"parts": parts, "scale": 0.3, "scale_by": case.scalars(1.5), "add": add}
            kernels.combine(Table(case.rows), source, target, **options, norm=norm if count else None)
            at = case.index(2)
            expected = (
                0.45 * (source[case.index(1)].double() + parts[:, at].double().sum(0)) + add * before[at].double()
            )
            torch.testing.assert_close(target[at].double(), expected, rtol=torch.finfo(written).eps / 2, atol=1e-6)
            case.assert_guards_kept(2, target, before)
            assert norm.item() == pytest.approx(target[at].double().square().sum().item() if count else -1, rel=1e-6)

    def test_combine_in_place_with_parts_of_odd_length(self, kernels):
        values, parts = torch.arange(101.0, device=kernels.device), torch.ones(2, 101, device=kernels.device)
        kernels.combine(Table([(101, 0, 0)]), values, values, parts=parts, scale=2.0, add=True)
        assert values.tolist() == [3 * value + 4 for value in range(101)]

    @pytest.mark.parametrize("dtype", FLOATS[1:], ids=str)
    def test_every_16_bit_number_is_copied_and_widened_exactly(self, kernels, dtype):
        source = every_16_bit_pattern(dtype, kernels.device)
        table, copy, wide = Table([(len(source), 0, 0)]), torch.zeros_like(source), torch.zeros_like(source).float()
        kernels.combine(table, source, copy)
        kernels.combine(table, source, wide)
        assert torch.equal(copy.view(torch.int16), source.view(torch.int16))
        assert_same(wide, source.float())

    @pytest.mark.parametrize("dtype", FLOATS[1:], ids=str)
    def test_narrowing_rounds_every_tie_as_torch_does(self, kernels, dtype):
        exact = every_16_bit_pattern(dtype, kernels.device).double()
        ties = ((exact[1:] + exact[:-1]) / 2).float().view(torch.int32)
        edges = torch.tensor([65519.9, 65520, 1e9, -3.4e38, 1e-45], device=kernels.device).view(torch.int32)
        odd_nans = torch.tensor([0x7F800001, 0x7FFFFFFF, -1], dtype=torch.int32, device=kernels.device)
        source = torch.cat([edges, odd_nans, ties - 1, ties, ties + 1, edges, odd_nans]).view(torch.float32)
        target = torch.zeros_like(source, dtype=dtype)
        kernels.combine(Table([(len(source), 0, 0)]), source, target)
        assert_same(target, source.to(dtype))

    @pytest.mark.parametrize("dtype", FLOATS, ids=str)
    def test_squared_norm_sees_exactly_its_rows(self, kernels, dtype):
        case = Case(kernels, 1, True)
        table, at, out = Table(case.rows), case.index(1), case.scalars(-1)
        values = case.buffer(dtype)[at] * 1000
        source = case.buffer(dtype).fill_(torch.nan).index_copy_(0, at, values)
        kernels.squared_norm(table, source, out)
        assert out.item() == pytest.approx(values.double().square().sum().item(), rel=1e-6)
        for position, bad in ((0, torch.inf), (2000, -torch.inf), (3000, torch.nan), (-1, torch.nan)):
            kernels.squared_norm(table, source.clone().index_fill_(0, at[position], bad), out)
            assert_same(out, case.scalars(abs(bad)))

    def test_norm_of_more_tiles_than_a_block_has_threads(self, kernels):
        out = torch.zeros(1, device=kernels.device)
        kernels.squared_norm(Table([(1, i) for i in range(260)]), torch.arange(260.0, device=kernels.device), out)
        assert out.item() == sum(i * i for i in range(260))

    def test_norm_reports_overflow_on_storing(self, kernels):
        source, norm = torch.full((40,), 1e5, device=kernels.device), torch.zeros(1, device=kernels.device)
        kernels.combine(Table([(40, 0, 0)]), source, torch.zeros_like(source).half(), norm=norm)
        assert norm.isinf()

    @pytest.mark.parametrize("empty", [True, False])
    def test_no_work_gives_a_norm_of_zero(self, kernels, empty):
        nothing, norms = torch.zeros(0, device=kernels.device), torch.ones(3, device=kernels.device)
        tables = {width: Table([] if empty else [(0, *[9] * (width - 1))]) for width in (2, 3, 5)}
        kernels.combine(tables[3], nothing, nothing, norm=norms[:1])
        kernels.squared_norm(tables[2], nothing, norms[1:2])
        state = {"master": nothing, "grad": nothing, "moments": (), "weight": nothing, "steps": nothing}
        kernels.update(SgdRule(), tables[5], **state, lr=norms[2:], control=norms)
        assert norms.tolist() == [0, 0, 1]

    @alignments
    @pytest.mark.parametrize("choice", range(len(RULES)))
    def test_update_follows_torch_optim(self, kernels, choice, together):
        rule, case = RULES[choice], Case(kernels, 3, together, seed=choice)
        master, weight = case.buffer(torch.float32), case.buffer(FLOATS[(choice + 1) % 3])
        moments = tuple(case.buffer(torch.float32).index_fill_(0, case.index(2), 0) for _ in range(3))
        before = [tensor.clone() for tensor in (master, weight, *moments)]
        table, lr = Table([(*row, 1) for row in case.rows]), case.scalars(0.05)
        reference = master[case.index(1)].double()
        optimizer = torch_optimizer(rule, [reference], lr.item())
        for step, dtype in enumerate(FLOATS, 1):
            grad = case.buffer(dtype).mul_(64)
            reference.grad, kept = grad[case.index(2)].double() / 64 * 0.75, grad.clone()
            optimizer.step()
            state = {"master": master, "grad": grad, "moments": moments, "weight": weight}
            kernels.update(
                rule, table, **state, steps=case.scalars(9, step), lr=lr, control=case.scalars(1 / 64, 0.75, 0)
            )
            assert torch.equal(grad, kept)
        torch.testing.assert_close(master[case.index(1)].double(), reference, rtol=1e-6, atol=1e-6)
        assert torch.equal(weight[case.index(3)], master[case.index(1)].to(weight.dtype))
        expected = [value for name, value in optimizer.state[reference].items() if name != "step"]
        for moment, value in itertools.zip_longest(moments, expected, fillvalue=torch.zeros_like(reference)):
            torch.testing.assert_close(moment[case.index(2)].double(), value, rtol=1e-6, atol=5e-7)
        for column, tensor, old in zip((1, 3, 2, 2, 2), (master, weight, *moments), before, strict=True):
            case.assert_guards_kept(column, tensor, old)

    def test_each_row_has_its_own_bias_correction(self, kernels):
        steps = torch.tensor([1.0, 2, 77, 100_000, 2**24], device=kernels.device)
        rule, ones = AdamRule(beta1=0.999, beta2=0.999999), torch.ones(100, device=kernels.device)
        master, table = 0 * ones, Table([(20, 20 * i, 20 * i, 0, i) for i in range(5)])
        state = {"master": master, "grad": ones, "moments": (0 * ones, 0 * ones), "weight": None}
        kernels.update(rule, table, **state, steps=steps, lr=ones[:1], control=steps.new_tensor([1, 1, 0]))
        mean, variance = ((1 - beta) / (1 - beta ** steps.double()) for beta in (rule.beta1, rule.beta2))
        expected = (-mean / (variance.sqrt() + rule.eps)).repeat_interleave(20)
        torch.testing.assert_close(master.double(), expected, rtol=5e-7, atol=0)

    @pytest.mark.parametrize("rule", [RULES[1], RULES[4]], ids=["adam", "sgd"])
    @pytest.mark.parametrize("skip", [0, 1])
    def test_bad_gradients_spread_unless_the_update_is_skipped(self, kernels, rule, skip):
        case = Case(kernels, 3, True)
        master, *moments = (case.buffer(torch.float32).abs_() for _ in range(4))
        before = [tensor.clone() for tensor in (master, *moments)]
        weight, grad = case.buffer(torch.bfloat16), case.buffer(torch.float16).fill_(torch.nan)
        grad[::2] = torch.inf
        state = {"master": master, "grad": grad, "moments": moments, "weight": weight, "steps": case.scalars(1 - skip)}
        table = Table([(*row, 0) for row in case.rows])
        kernels.update(rule, table, **state, lr=case.scalars(0.1), control=case.scalars(1, 1, skip))
        assert_same(weight[case.index(3)], master[case.index(1)].bfloat16())
        if skip:
            assert_same([master, *moments], before)
        else:
            assert not any(t[case.index(1)].isfinite().any() for t in (master, *moments[: rule.moment_count]))

    @alignments
    def test_8_bit_moments_are_torchs_rounded_to_a_neighbouring_level(self, kernels, together):
        case, rule = Case(kernels, 2, together), Adam8Rule(weight_decay=0.1, decoupled=together, maximize=not together)
        coded, at = Coded(kernels, case.rows, case.buffer(torch.float32)), case.index(1)
        before, reference = coded.master.clone(), coded.master[at].double()
        optimizer = torch_optimizer(rule, [reference], 0.125)
        for dtype in FLOATS:
            grad = case.buffer(dtype)
            reference.grad = grad[at].double()
            optimizer.step()
            coded.step(grad, rule)
            torch.testing.assert_close(coded.master[at].double(), reference, rtol=1e-4, atol=1e-4)
            for k, name in enumerate(("exp_avg", "exp_avg_sq")):
                exact, stored = optimizer.state[reference][name], coded.moment(k).double()
                gap, reach = 2.0 ** (exact.frexp().exponent - 4), exact.abs().max() * 2.0 ** (-15, -31)[k]
                assert ((stored - exact).abs() <= torch.maximum(1.001 * gap, reach)).all()
                assert abs((stored.abs() - exact.abs()).sum()) < 2e-3 * exact.abs().sum()
                exact.copy_(stored)
        assert torch.equal(coded.weight[at], coded.master[at].bfloat16())
        case.assert_guards_kept(1, coded.master, before)
        for each in coded.codes:
            assert not each.index_fill(0, case.index(2), 0).any()
        kept = [tensor.clone() for tensor in (coded.master, *coded.codes, *coded.floors)]
        coded.weight.zero_()
        coded.step(grad.fill_(torch.nan), rule, skip=1)
        assert_same([coded.master, *coded.codes, *coded.floors], kept)
        assert torch.equal(coded.weight[at], coded.master[at].bfloat16())

    def test_bad_values_among_8_bit_moments_go_as_far_as_among_exact_ones(self, kernels):
        grad = torch.ones(777, device=kernels.device)
        grad[256:512], grad[[3, 770]], grad[[100, 771]], grad[200] = 0, torch.inf, torch.nan, -torch.inf
        coded, reference = Coded(kernels, [(777, 0, 0)], torch.ones_like(grad)), torch.ones_like(grad)
        optimizer = torch_optimizer(AdamRule(), [reference], 0.125)
        for reference.grad in (grad, grad.nan_to_num(1, 1, 1), grad.nan_to_num(1, 1, 1)):
            optimizer.step()
            coded.step(reference.grad)
            torch.testing.assert_close(coded.master, reference, rtol=0, atol=0.03, equal_nan=True)
            assert torch.equal(coded.moment(1).isfinite(), grad.isfinite())
        assert coded.master[256:512].eq(1).all() and not coded.moment(0)[256:512].any()

    def test_a_small_variance_beside_a_large_one_never_lengthens_a_step(self, kernels):
        grad = torch.logspace(-15, 3, 250, device=kernels.device)
        coded, rule = Coded(kernels, [(250, 0, 0)], torch.zeros_like(grad)), Adam8Rule(eps=1e-30)
        reference = torch.zeros_like(grad)
        optimizer = torch_optimizer(rule, [reference], 0.125)
        for reference.grad in (grad, 0 * grad, 0 * grad):
            optimizer.step()
            coded.step(reference.grad, rule)
        ratio = coded.master / reference
        assert ratio.max() < 1.15 and ratio[grad > 0.1].min() > 0.85
