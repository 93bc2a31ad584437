"""torch's layers and their gradients against torch itself, at odd shapes."""

import pytest
from hypothesis import given, settings, strategies
from support.loop_devices import GPUS, loop_device, tuned

torch = pytest.importorskip("torch")
st = pytest.importorskip("surefoot.torch")
F = torch.nn.functional
attention = F.scaled_dot_product_attention

IMAGE, LINE, VOLUME = (2, 4, 9, 11), (3, 4, 13), (1, 2, 5, 4, 7)
HEADS = [(2, 4, 5, 6), (2, 4, 7, 6), (2, 4, 7, 6)]
ALLOWED = torch.arange(35).reshape(5, 7) % 4 * torch.arange(5)[:, None] > 0  # a row is all masked


def transposed_heads(x):
    q = x.view(2, 5, 3, 4).transpose(1, 2)
    return attention(q, q * 2, -q, is_causal=True).transpose(1, 2).contiguous().view(2, 5, 12)


# Each has the shapes of its operands.
OPERATIONS = {
    "conv1d": (lambda x, w, b: F.conv1d(x, w, b, 2, 3, 2, 2), LINE, (6, 2, 3), (6,)),
    "conv2d": (lambda x, w, b: F.conv2d(x, w, b, padding=1), IMAGE, (5, 4, 3, 3), (5,)),
    "conv2d-strided": (
        lambda x, w: F.conv2d(x, w, None, (3, 2), (0, 2), (1, 2)),
        IMAGE,
        (3, 4, 2, 3),
    ),
    "conv2d-depthwise": (
        lambda x, w: F.conv2d(x, w, padding="same", groups=4),
        IMAGE,
        (8, 1, 3, 5),
    ),
    "conv2d-pointwise": (lambda x, w: F.conv2d(x, w, stride=2, padding=1), IMAGE, (3, 4, 1, 1)),
    "conv3d": (lambda x, w: F.conv3d(x, w, stride=(1, 2, 3), padding=1), VOLUME, (3, 2, 2, 3, 2)),
    "transposed1d": (lambda x, w: F.conv_transpose1d(x, w, None, 3, 4, 2, 1, 2), LINE, (4, 3, 2)),
    "transposed2d": (
        lambda x, w, b: F.conv_transpose2d(x, w, b, (2, 1), 1, (1, 0), 2),
        *(IMAGE, (4, 3, 4, 3), (6,)),
    ),
    "max-pool": (lambda x: F.max_pool2d(x.relu(), 2), IMAGE),
    "max-pool-overlapping": (lambda x: F.max_pool2d(x, 3, 2, 1, (1, 2), True), IMAGE),
    "max-pool1d": (lambda x: F.max_pool1d(x, 2, 3, ceil_mode=True), LINE),
    "max-pool-indices": (lambda x: torch.mul(*F.max_pool2d(x, 2, return_indices=True)) / 50, IMAGE),
    "average-pool": (lambda x: F.avg_pool2d(x, (3, 4), 2, 1, True), IMAGE),
    "average-pool-inside": (lambda x: F.avg_pool1d(x, 4, 3, 2, True, False), LINE),
    "pool3d": (lambda x: F.avg_pool3d(x, 2, divisor_override=3) + F.max_pool3d(x, 2), VOLUME),
    "adaptive-average": (lambda x: F.adaptive_avg_pool2d(x, (4, 13)), IMAGE),
    "adaptive-max": (lambda x: F.adaptive_max_pool2d(x, (4, 3)), IMAGE),
    "nearest": (lambda x: F.interpolate(x, scale_factor=(2, 1.7)), IMAGE),
    "nearest-exact": (lambda x: F.interpolate(x, 5, mode="nearest-exact"), LINE),
    "bilinear": (lambda x: F.interpolate(x, scale_factor=(2.3, 0.6), mode="bilinear"), IMAGE),
    "linear-corners": (lambda x: F.interpolate(x, 30, mode="linear", align_corners=True), LINE),
    "bicubic": (lambda x: F.interpolate(x, (13, 7), mode="bicubic"), IMAGE),
    "edges": (
        lambda x: F.pad(F.pad(x, (2, 1, 0, 3), "reflect"), (-1, 2, 3, 0), "replicate"),
        IMAGE,
    ),
    "weight-norm": (lambda v, g: torch._weight_norm(v, g, 0), LINE, (3, 1, 1)),
    "shrinking": (lambda x: F.softshrink(x) + F.hardshrink(x, 0.2) + x.sgn(), LINE),
    "logcumsumexp": (lambda x: x.logcumsumexp(1), (3, 5)),
    "pixel-shuffle": (lambda x: F.pixel_shuffle(x, 2), IMAGE),
    "unfold": (lambda x: F.unfold(x, 3, padding=1, stride=2).unfold(2, 4, 3), IMAGE),
    "attention": (lambda *x: attention(*x, scale=0.3), *HEADS),
    "attention-masked": (lambda *x: attention(*x, ALLOWED), *HEADS),
    "attention-biased": (attention, *HEADS, (4, 1, 7)),
    "attention-grouped": (
        lambda *x: attention(*x, is_causal=True, enable_gqa=True),
        *(HEADS[0], (2, 2, 7, 6), (2, 2, 7, 6)),
    ),
    "attention-viewed": (transposed_heads, (2, 5, 12)),
    "layer-norm": (lambda x, w, b: F.layer_norm(x, (9, 11), w, b), IMAGE, (9, 11), (9, 11)),
    "batch-norm": (lambda x, w, b: F.batch_norm(x, None, None, w, b, True), IMAGE, (4,), (4,)),
    "other-norms": (lambda x: F.group_norm(x, 2) * F.instance_norm(x) * F.rms_norm(x, [11]), IMAGE),
    "gelu": (lambda x: F.gelu(x) * F.gelu(x + 1, approximate="tanh"), LINE),
    "softmax": (lambda x: x.softmax(1) + x.log_softmax(-1), LINE),
    "blends": (
        lambda x, y: x.lerp(y, 0.3) + x.lerp(y, y).addcmul(x, y, value=2).addcdiv(x, y.exp()),
        *(LINE, LINE),
    ),
    "entropies": (
        lambda x, y: (
            F.binary_cross_entropy(x.sigmoid(), y.sigmoid().detach())
            + F.cross_entropy(y, x.argmax(1), ignore_index=2, label_smoothing=0.1)
        ),
        *(LINE, LINE),
    ),
    "sort": (lambda x: x.sort(1, descending=True)[0] + x.round().argsort(stable=True), LINE),
    "scatter-reduce": (
        lambda x, y: (
            x.scatter_reduce(2, y.argsort() // 3, y, "amax", include_self=False)
            + x.scatter_reduce(1, y.argsort() % 3, y, "mean")
        ),
        *(LINE, LINE),
    ),
    "top-k": (lambda x: x.topk(3)[0] * x.topk(3, largest=False)[1], LINE),
}
# lavapipe takes a second or more to compile each. A card runs them all.
COMPILED = ["conv2d", "transposed2d", "max-pool-overlapping", "bilinear", "attention-viewed"]


def agrees_with_torch(device, operation, *shapes):
    torch.manual_seed(0)
    operands = [torch.randn(shape, requires_grad=True) for shape in shapes]

    def step(operands, _):
        y = operation(*operands)
        return operands, (y, *torch.autograd.grad(y.sin().sum(), operands))

    _, found = st.Loop(step, device).run(operands, 1)
    for ours, theirs in zip(found, step(operands, None)[1], strict=True):
        tolerance = 3e-5 * float(theirs.detach().abs().max())
        torch.testing.assert_close(ours[0], theirs, rtol=0, atol=tolerance)


@pytest.mark.parametrize("device", ["torch-replayed", *GPUS])
@pytest.mark.parametrize("name", OPERATIONS)
def test_an_operation_and_its_gradient(name, device):
    """The first step is compared with the NumPy interpreter's as well."""
    agrees_with_torch(loop_device(device), *OPERATIONS[name])


@pytest.mark.parametrize(
    ("name", "adapter"),
    [
        *((name, "lavapipe") for name in COMPILED),
        *(pytest.param(name, "card", marks=pytest.mark.gpu) for name in OPERATIONS),
    ],
)
def test_with_tiled_products(name, adapter):
    device = tuned(adapter, product_work=1, unroll=8 if adapter == "card" else 1)
    agrees_with_torch(device, *OPERATIONS[name])


AXIS = strategies.tuples(*(strategies.integers(*each) for each in ((1, 4), (1, 3), (0, 3), (1, 2))))


@pytest.mark.parametrize("device", ["reference", GPUS[0]])
@settings(max_examples=12)
@given(AXIS, AXIS, strategies.integers(1, 2), strategies.integers(7, 10), strategies.booleans())
def test_any_geometry(device, down, across, groups, side, ceil_mode):
    size, stride, padding, dilation = zip(down, across, strict=True)
    half = [min(amount, n // 2) for amount, n in zip(padding, size, strict=True)]

    def layers(x, w):
        y = F.conv2d(x, w, None, stride, padding, dilation, groups)
        results = (
            F.conv_transpose2d(y / 20, w, None, stride, padding, 0, groups, dilation),
            F.max_pool2d(x, size, stride, half, dilation, ceil_mode),
            F.avg_pool2d(x, size, stride, half, ceil_mode, groups == 1),
        )
        return torch.cat([each.flatten() for each in results])

    agrees_with_torch(loop_device(device), layers, (2, 2 * groups, side, 9), (4, 2, *size))
