"""A compiled model means to autograd what the plain one does. Each habit runs on both, and they must agree."""

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
from torch import nn
from torch.utils.checkpoint import checkpoint

import zfx
from tests.habits import Habits, Net, data
from zfx.errors import ZfxError

habit = Habits()


def chain(net, x):
    """Returns as a Hugging Face model does."""
    first = net.a(x).tanh()
    second = net.b(first).tanh() + first
    logits = net.c(second)
    return logits.square().mean() + first.mean(), logits, (first, second), net.d(first)


# Aliases.


@habit(one_graph=True)
def edits_an_output_that_another_views(wrap):
    def forward(net, x):
        logits = net.b(net.a(x))
        return logits, logits[:-1].T, logits.detach()

    model = wrap(Net(forward))
    logits, shifted, detached = model(data())
    logits /= 0.5
    shifted.sin().sum().backward()
    return detached


@habit(one_graph=True)
def edits_one_of_two_halves(wrap):
    def forward(net, x):
        hidden = net.a(x)
        return hidden[:, :2], hidden[:, 2:]

    left, right = wrap(Net(forward))(data())
    left.mul_(3)
    (left * right).sum().backward()


@habit
def edits_one_of_two_overlapping_views(wrap):
    def forward(net, x):
        hidden = net.a(x)
        return hidden[1:], hidden[:-1]

    later, earlier = wrap(Net(forward))(data())
    later.mul_(3)
    earlier.sin().sum().backward()


@habit
def edits_a_view_of_its_input(wrap):
    leaf = data().requires_grad_()
    x = leaf * 2
    loss, view = wrap(Net(lambda net, x: (net.a(x * 2).sum(), x[1:])))(x)
    view.mul_(3)
    (loss + x.sin().sum()).backward()
    return leaf.grad


@habit(one_graph=True)
def edits_what_only_an_unused_output_saved(wrap):
    x = data()
    loss, probabilities = wrap(Net(lambda net, x: (net.a(x * 2).sum(), net.b(x).softmax(-1))))(x)
    probabilities.detach().clamp_(max=0.1)
    x.zero_()
    loss.backward()


@habit
def buffers_come_to_share_memory(wrap):
    def forward(net, x):
        before = net.second.sin()
        net.first.add_(1)
        return net.a(x * before + x * net.second.sin()).sum()

    model = wrap(Net(forward, first=torch.zeros(4), second=torch.zeros(4)))
    losses = [model(data())]
    model.second.set_(model.first)
    losses += [model(data()), model(model.first.expand(3, 4))]
    sum(losses).backward()
    return losses


@habit(one_graph=True)
def redraws_noise_between_forwards(wrap):
    model = wrap(Net(lambda net, x: (net.a(x) @ (net.b.weight + net.noise)).sin().sum(), noise=torch.zeros(4, 4)))
    first = model(data())
    model.noise.normal_()
    second = model(data(1))
    model.noise.data.normal_()
    (first + second).backward()


# Gradients between outputs.


@habit(one_graph=True)
def hooks_outputs(wrap):
    model, seen = wrap(Net(chain)), []
    for changes in (False, True):
        loss, logits, (first, second), unused = model(data())
        for output in (logits, first, unused):
            output.register_hook(
                lambda g, changes=changes: seen.append(g) or (g.clamp(-0.02, 0.02) if changes else None)
            )
        second.retain_grad()
        total = loss + first.sin().sum() / 50
        del loss, logits, first
        total.backward()
        seen.append(second.grad)
    return seen


@habit(one_graph=True)
def hooks_an_output_after_editing_it(wrap):
    loss, logits, *_ = wrap(Net(lambda net, x: ((y := net.a(x)).sum(), y)))(data())
    logits.mul_(2)
    logits.register_hook(lambda g: g + 1)
    (loss + logits.sum()).backward()


@habit(one_graph=True)
def hooks_the_node_of_an_output(wrap):
    loss, logits, *_ = wrap(Net(chain))(data())
    logits.grad_fn.register_prehook(lambda gradients: (gradients[0] * 2,))
    loss.backward()


@habit(one_graph=True)
def differentiates_by_outputs(wrap):
    model, x = wrap(Net(chain)), data().requires_grad_()
    loss, logits, (first, second), _ = model(x)
    seen = [torch.autograd.grad(loss, inputs, retain_graph=True) for inputs in (first, (second, x), (logits, first))]
    loss.backward(inputs=[second, model.a.bias], retain_graph=True)
    logits.sum().backward()
    return seen, second.grad


@habit
def hooks_an_output_inside_a_checkpoint(wrap):
    model, seen = wrap(Net(chain)), []
    loss, _, (first, _), _ = checkpoint(model, data(), use_reentrant=False)
    first.register_hook(seen.append)
    loss.backward()
    return seen


@habit
def hooks_inside_forward(wrap):
    def on_input(net, x):
        x.register_hook(lambda g: g / 10)
        return net.a(x)

    def retains_input(net, x):
        x.retain_grad()
        return net.a(x)

    def on_output(net, x):
        (y := net.a(x)).retain_grad()
        return y

    def on_weight(net, x):
        net.a.weight.register_hook(lambda g: g * 2)
        return net.a(x)

    seen = []
    for forward in (on_input, retains_input, on_output, on_weight):
        model, leaf = wrap(Net(forward)), data().requires_grad_()
        for _ in range(2):
            x = leaf * 2
            y = model(x)
            (y.sin().sum() + x.square().sum()).backward()
        seen += [leaf.grad, *(tensor.grad for tensor in (x, y) if tensor.retains_grad)]
    return seen


# Backward that isn't linear.


class AddLoss(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x, loss: x.view_as(x))
    backward = staticmethod(lambda ctx, g: (g, torch.ones(())))


class Offset(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x, y: (x * 2, y * 2))
    backward = staticmethod(lambda ctx, g, h: (g + 1, h + 1))


class Picky(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y):
        ctx.set_materialize_grads(False)
        return x * 2, y * 2

    backward = staticmethod(lambda ctx, g, h: (g if h is not None else -g, h))


def constant_hook(net, x):
    hidden = net.b(x)
    hidden.register_hook(lambda g: torch.ones(3, 4))
    return net.a(x), hidden * 2


def adds_loss(net, x):
    return AddLoss.apply(net.b(x), net.c(x).square().mean())


@habit
def reaches_some_functions(wrap):
    forwards = [
        lambda net, x: (net.a(x), adds_loss(net, x)),
        lambda net, x: (adds_loss(net, x), net.a(x)),
        lambda net, x: ((y := net.a(x)), checkpoint(adds_loss, net, y, use_reentrant=True)),
        lambda net, x: Offset.apply(net.a(x), net.b(x)),
        lambda net, x: Picky.apply(net.a(x), net.b(x)),
        constant_hook,
    ]
    for forward in forwards:
        wrap(Net(forward))(data())[0].sin().sum().backward()


@torch.library.custom_op("zfx_tests::draw_mask", mutates_args=())
def draw_mask(x: torch.Tensor) -> torch.Tensor:
    return (torch.rand_like(x) > 0.5).to(x.dtype)


@torch.library.custom_op("zfx_tests::add_noise", mutates_args=("x",))
def add_noise(x: torch.Tensor) -> None:
    x.add_(torch.rand_like(x))


draw_mask.register_fake(torch.empty_like)


@habit(one_graph=True)
def recomputes_untagged_random_ops(wrap):
    def block(net, x):
        add_noise(noise := torch.zeros(4))
        draw_mask(x)
        return net.a(x) * draw_mask(x) * noise + net.b(x) * draw_mask(x)

    wrap(Net(lambda net, x: checkpoint(block, net, x, use_reentrant=False)))(data()).sum().backward()
    return torch.rand(1)


# Changes between forward and backward.


@habit(one_graph=True)
def freezes_and_hooks_after_forward(wrap):
    model = wrap(Net(chain))
    loss = model(data())[0]
    model.a.weight.requires_grad_(False)
    model.b.weight.register_hook(lambda g: g * 3)
    loss.backward()


# Autograd inside forward.


def deep(net, x):
    return net.body(net.a(x)).square().mean()


@habit
def calls_backward_inside(wrap):
    def forward(net, x):
        deep(net, x).backward()
        (net.b(x).sum() + deep(net, x)).backward(inputs=[net.b.bias, net.body[0].bias])
        return deep(net, x * 2)

    model = wrap(Net(forward))
    model(data())
    model(data(1)).backward()


@habit
def takes_gradients_of_weights_inside(wrap):
    def forward(net, x):
        weights = [net.a.weight, *net.body.parameters()]
        plain = torch.autograd.grad(deep(net, x), weights)
        size = float(plain[1].sum())
        found = torch.autograd.grad(deep(net, x) + net.body[0].bias.sum(), weights, create_graph=True)
        return size * sum(gradient.square().sum() for gradient in found)

    model = wrap(Net(forward))
    for step in range(2):
        model(data(step)).backward()


@habit
def freezes_inside(wrap):
    def forward(net, x):
        kept = net.a.weight
        x = x @ kept
        net.body.requires_grad_(False)
        kept.requires_grad = False
        x = net.body(x @ kept)
        net.body[0].requires_grad_(True)
        kept.requires_grad_(True)
        net.b.requires_grad_(True)
        return net.b(net.body(x @ kept)).sum() * float(x.detach().sum())

    model = Net(forward)
    model.b.requires_grad_(False)
    wrap(model)(data()).backward()
    return [parameter.requires_grad for parameter in model.parameters()]


@habit
def freezes_inside_for_good(wrap):
    def forward(net, x):
        net.a.requires_grad_(False)
        net.b.requires_grad_(True)
        return net.b(net.a(x)).sum()

    model = Net(forward)
    model.b.requires_grad_(False)
    wrap(model)
    for step in range(2):
        model(data(step)).backward()
    return [parameter.requires_grad for parameter in model.parameters()]


@habit
def asks_for_inference_mode(wrap):
    model = wrap(Net(lambda net, x: net.a(x) * (1 + torch.is_inference_mode_enabled())))
    model(data()).sum().backward()
    with torch.inference_mode():
        return model(data())


@habit(one_graph=True)
def enables_gradients_inside(wrap):
    model = wrap(Net(torch.enable_grad()(deep)))
    with torch.no_grad():
        loss = model(data())
    loss.backward()


@habit(same_data=True)
def reads_and_edits_grad_inside(wrap):
    def forward(net, x):
        float(x.sum())
        net.a.weight.calls = getattr(net.a.weight, "calls", 0) + 1
        if net.a.weight.grad is not None:
            x = x @ net.a.weight.grad
            net.a.weight.grad.data.mul_(0.5)
            net.body.zero_grad()
        return deep(net, x) * net.a.weight.calls

    model = wrap(Net(forward))
    for step in range(3):
        model(data(step)).backward()
    return model.a.weight.calls


# Derivatives of other kinds.


def critic(net, x):
    features = nn.functional.dropout(net.norm(net.spectral(net.a(x))).tanh(), 0.3)
    return net.body(features).sum(1), features


def peeking_critic(net, x):
    return critic(net, x * (1 + 0 * float(x.detach().sum())))


@habit
def penalizes_gradients(wrap):
    seen = []
    for forward in (critic, peeking_critic):
        spectral = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))
        model = wrap(Net(forward, norm=nn.BatchNorm1d(4), spectral=spectral))
        for step in range(2):
            x = data(step).requires_grad_()
            scores, features = model(x)
            other = model(data(9))[0]
            slopes = torch.autograd.grad(scores.square().sum(), (x, features), create_graph=True)
            (other.mean() + sum((slope.norm(dim=1) - 1).square().mean() for slope in slopes)).backward()
            seen += [x.grad, model.norm.running_mean.clone(), torch.rand(1)]
    return seen


@habit
def transforms(wrap):
    model = wrap(Net(lambda net, x: net.body(net.a(x).tanh())))
    x, total = data(), lambda x: model(x).sin().sum()
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(model(forward_ad.make_dual(x, data(1)))).tangent
    seen = [
        tangent,
        torch.func.grad(total)(x),
        torch.func.vmap(model)(x),
        torch.func.jvp(model, (x,), (data(1),)),
        torch.func.vmap(torch.func.jacrev(model))(x),
        torch.func.hessian(total)(x[0]),
    ]
    sum(tensor.square().sum() for tensor in (*seen[:3], *seen[3], *seen[4:])).backward()
    return (
        seen,
        torch.autograd.functional.jacobian(model, x, vectorize=True),
        torch.autograd.functional.hessian(total, x[0]),
    )


@habit
def calls_functionally(wrap):
    model = wrap(Net(deep))
    model(data())
    own = torch.func.functional_call(model, dict(model.named_parameters()), data())
    other = {"a.weight": torch.eye(4), "body.0.bias": torch.ones(4)}
    loss_of = lambda weights: torch.func.functional_call(model, weights, data())  # noqa: E731
    seen = [own, loss_of(other), torch.func.grad(loss_of)(other)["a.weight"], model(data())]
    (own + seen[1] + seen[3]).backward()
    return seen


@habit(stages=[3])
def under_torch_compile(wrap):
    model = wrap(Net(deep))
    sequence = wrap(nn.Sequential(nn.Linear(4, 4)))

    def step(x):
        loss = model(x.sin()).exp() + (sequence(x) @ model.b.weight).sum()
        loss.backward()
        return loss.detach()

    compiled = [torch.compile(f, backend="aot_eager") for f in (model, sequence, step)]
    for number in range(2):
        (compiled[0](data(number)) + compiled[1](data(number)).sum()).backward()
        loss = compiled[2](data(number))
    return loss


@pytest.mark.parametrize("name", habit)
def test_habit(ranks, name):
    ranks(2).run(check, name, timeout=60)


def check(name, **options):
    habit.check(name, **options)


@pytest.mark.parametrize(
    "name", ["hooks_outputs", "penalizes_gradients", "reads_and_edits_grad_inside", "freezes_inside"]
)
def test_habit_without_a_process_group_and_with_offload(name):
    check(name, stage=3, offload_optimizer="cpu", offload_params="cpu")


def test_an_edit_to_what_backward_needs_is_an_error():
    output = zfx.compile(Net(lambda net, x: net.a(x).exp()))(data())
    output.mul_(2)
    with pytest.raises(ZfxError, match="modified by an inplace operation"):
        output.sum().backward()


def test_what_a_double_backward_can_not_do_is_refused():
    model, x = zfx.compile(Net(deep)), data().requires_grad_()
    with pytest.raises(ZfxError, match=r"Use torch\.autograd\.grad"):
        model(x).backward(inputs=[model.a.bias], create_graph=True)
    loss = model(x)
    model.eval()
    with pytest.raises(ZfxError, match="have changed since"):
        torch.autograd.grad(loss, x, create_graph=True)


def test_fp16_refuses_what_would_miss_its_loss_scale():
    model, x = zfx.compile(Net(deep), precision="fp16"), data().requires_grad_()
    with pytest.raises(ZfxError, match="use bf16"):
        torch.autograd.grad(model(x), x, create_graph=True)
    with pytest.raises(ZfxError, match="use bf16"):
        torch.func.grad(model)(data())
    with pytest.raises(ZfxError, match="use bf16"):
        zfx.compile(Net(lambda net, x: deep(net, x).backward()), precision="fp16")(data())
    for observe in (torch.Tensor.retain_grad, lambda tensor: tensor.register_hook(print)):
        loss, logits, _, unused = zfx.compile(Net(chain), precision="fp16")(data())
        observe(unused)
        loss.backward(retain_graph=True)
        observe(logits)
        with pytest.raises(ZfxError, match="output from which another is made"):
            loss.backward()


def test_grad_inside_forward_has_the_dtype_of_its_weight():
    seen = []
    model = zfx.compile(Net(lambda net, x: seen.append(net.a.weight.grad) or net.a(x).sum()), precision="bf16")
    model(data()).backward()
    model(data())
    torch.testing.assert_close(seen, [None, model.a.weight.grad.detach().bfloat16()])


def test_a_gradient_penalty_in_bf16_meets_fp32_buffers():
    torch.manual_seed(0)
    plain = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))
    torch.manual_seed(0)
    model = zfx.compile(nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)), precision="bf16")
    for subject in (plain, model):
        for step in range(2):
            x = data(step).requires_grad_()
            torch.autograd.grad(subject(x).square().sum(), x, create_graph=True)[0].square().mean().backward()
    torch.testing.assert_close(model.bias.grad.detach(), plain.bias.grad, atol=0.05, rtol=0.05)


def test_a_second_backward_for_an_unrelated_output_names_the_remedy():
    first, second = zfx.compile(Net(lambda net, x: (net.a(x).tanh().sum(), net.b(x).tanh().sum())))(data())
    first.backward()
    with pytest.raises(ZfxError, match="retain_graph=True"):
        second.backward()
