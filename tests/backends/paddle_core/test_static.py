"""`paddle.jit.save` and `to_static` of quantized layers."""

import numpy as np
import pytest

import qregistry as qr
from graph_cases import KINDS, SHAPE, by_expert, fill, packed_bytes
from support import Framework, error, run_python

paddle = pytest.importorskip("paddle")
nn, InputSpec = paddle.nn, paddle.static.InputSpec
N, K = SHAPE

RUN_ALONE = """
import sys
sys.modules["qregistry"] = sys.modules["qregistry_paddle"] = None
import numpy as np, paddle, paddle.inference

prefix = sys.argv[1]
inputs = list(np.load(f"{prefix}.inputs.npz").values())
loaded = paddle.jit.load(prefix)(*map(paddle.to_tensor, inputs))
config = paddle.inference.Config(f"{prefix}.json", f"{prefix}.pdiparams")
config.disable_glog_info()
inferred = paddle.inference.create_predictor(config).run(list(map(paddle.to_tensor, inputs)))
np.savez(f"{prefix}.outputs.npz", *(each.numpy() for each in (*loaded, *inferred)))
"""


class EveryKind(nn.Layer):
    def __init__(self, rng):
        from qregistry_paddle.experts import FloatStack

        super().__init__()
        self.dense = nn.LayerList(nn.Linear(K, N, bias_attr=False) for _ in KINDS)
        self.tables = nn.LayerList(nn.Embedding(N, K) for _ in range(3))
        self.members = nn.LayerList(nn.Linear(K, N, bias_attr=False) for _ in range(3))
        stack = FloatStack(list(self.members))
        pairs = zip(self.dense, KINDS.values(), strict=True)
        self.weights = [fill(layer, scheme, rng) for layer, scheme in pairs]
        pairs = zip(self.tables, ("int4 ordered", "int3 g24", "ccq"), strict=True)
        self.rows = [fill(layer, KINDS[name], rng) for layer, name in pairs]
        self.stacked = fill(stack, KINDS["int4 ordered"], rng, experts=3)

    def forward(self, x, ids, experts):
        outputs = [layer(x) for layer in self.dense] + [table(ids) for table in self.tables]
        return [*outputs, self.members[0].stack(x[0], experts), self.members[2](x)]

    def expected(self, x, ids, experts):
        outputs = [x @ weight.T for weight in self.weights] + [rows[ids] for rows in self.rows]
        return [*outputs, by_expert(x[0], self.stacked, experts), x @ self.stacked[2].T]


@pytest.mark.slow
def test_every_kind_of_layer_is_saved_packed_and_runs_without_qregistry(tmp_path, rng):
    model = EveryKind(rng)
    shapes = {"float32": [None, None, K], "int64": [None, None], "int32": [None]}
    prefix = tmp_path / "model"
    paddle.jit.save(model, str(prefix), [InputSpec(shape, kind) for kind, shape in shapes.items()])
    assert (tmp_path / "model.pdiparams").stat().st_size < 1.05 * packed_bytes(model)

    x = rng.standard_normal((2, 5, K), np.float32)
    inputs = x, rng.integers(0, N, (3, 7)), np.array([2, 0, 2, 3, -1, 2, 0, 2, 2, 0], np.int32)
    np.savez(f"{prefix}.inputs.npz", *inputs)
    run_python("-c", RUN_ALONE, prefix)
    found = np.load(f"{prefix}.outputs.npz").values()
    for output, expected in zip(found, 2 * model.expected(*inputs), strict=True):
        assert error(output, expected) < 1e-6


class Block(nn.Layer):
    """A table that is also the head, a dense layer with a bias, and gated experts."""

    def __init__(self):
        super().__init__()
        self.embed_tokens = nn.Embedding(40, 64, padding_idx=1)
        self.o_proj = nn.Linear(64, 64, bias_attr=nn.initializer.Normal())
        tree = Framework("paddle").tree
        sizes = {"gate_proj": (64, 32), "up_proj": (64, 32), "down_proj": (32, 64)}
        bias = nn.initializer.Normal()
        self.experts = nn.LayerList(
            tree({name: nn.Linear(*size, bias_attr=bias) for name, size in sizes.items()})
            for _ in range(3)
        )

    def forward(self, ids):
        x = self.o_proj(self.embed_tokens(ids)).reshape([-1, 64])
        weights, chosen = x[:, :3].topk(2)
        x = x + self.experts(x, chosen, weights)
        return paddle.matmul(x, self.embed_tokens.weight, transpose_y=True)


def block(activations="a16"):
    paddle.seed(0)
    flag = {"quantization": "w4a8", "rules": {"embed_tokens": "wint8"}}
    return qr.quantize(Block(), flag, activations=activations)


@pytest.mark.parametrize("full_graph", [True, False])
def test_to_static_agrees_with_eager_calls_and_follows_updates(full_graph, rng):
    eager = block()
    spec = [InputSpec([None, None], "int64")] if full_graph else None
    static = paddle.jit.to_static(block(), spec, full_graph=full_graph, backend=None)
    for shape in ((2, 3), (1, 7)):
        ids = paddle.to_tensor(rng.integers(0, 4, shape))
        assert error(static(ids), eager(ids)) < 1e-5
        new = {"o_proj.weight": paddle.randn([64, 64])}
        for model in (eager, static):
            qr.update_weights(model, new)


def test_gradients_pass_through_a_static_layer(rng):
    weight = rng.standard_normal((N, K), np.float32)
    model = qr.quantize(nn.Sequential(Framework("paddle").linear(weight)), "wint4")
    x = paddle.randn([3, K])
    x.stop_gradient = False
    paddle.jit.to_static(model, full_graph=True, backend=None)(x).sum().backward()
    assert error(x.grad, model[0].dequantize().numpy().sum(0) * np.ones((3, 1))) < 1e-5


def test_inputs_that_must_be_rounded_are_refused(tmp_path):
    with pytest.raises(qr.QuantizationError, match="activations='native'"):
        paddle.jit.save(block("native"), str(tmp_path / "model"), [InputSpec([None, 3], "int64")])
