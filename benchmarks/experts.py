"""Time a layer of experts beside transformers' float ones and Humming, and judge the targets."""

import copy
import importlib.util
from functools import partial

import torch
import transformers
from targets import Target, off_hopper, off_hopper_targets, parser, report

import qregistry as qr
from qregistry import bench
from qregistry.bench.layers import distance
from qregistry_torch_core.bench import humming_layer

# Model type, experts, experts per token, hidden and intermediate size.
MODELS = {
    "Qwen3-30B-A3B": ("qwen3_moe", 128, 8, 2048, 768),
    "gpt-oss-20b": ("gpt_oss", 32, 4, 2880, 2880),
}
SCHEMES = {"int4": "wint4", "mxfp4": "mxfp4", "nvfp4": "nvfp4", "fp8 block": "block_wise_fp8"}
PRODUCTS = tuple(f"{label} products" for label in SCHEMES)
TOLERANCE = 0.3  # three products with 4-bit weights are off by about 0.2; nonsense by 1 or more

CPU_TARGETS = [Target(tuple(SCHEMES), (1, 1), ("transformers",), 2)]
GPU_TARGETS = [
    Target(PRODUCTS, (1, 16), ("humming",), 1.2),
    Target(PRODUCTS, (17, 4096), ("humming",), 1),
    Target(("int4", "mxfp4", "nvfp4"), (1, 64), ("transformers",), 2.5),
]


def float_experts(testbed, kind, count, hidden, inner):
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "moe_intermediate_size": inner}
    config = transformers.AutoConfig.for_model(
        kind, num_hidden_layers=1, num_experts=count, num_local_experts=count, **sizes
    )
    with torch.device("meta"):
        experts = transformers.AutoModel.from_config(config).layers[0].mlp.experts
    experts = (
        experts.to(testbed.like.dtype).to_empty(device=testbed.like.device).requires_grad_(False)
    )
    for parameter in experts.parameters():
        parameter.normal_(std=hidden**-0.5)
    return experts


def implementations(experts):
    """transformers' ways to run the same weights."""
    for name in ("eager", "grouped_mm", "batched_mm"):
        variant = copy.copy(experts)
        variant.config = copy.deepcopy(experts.config)
        variant.config._experts_implementation = name
        yield f"transformers {name}", variant


def stacks(experts):
    """The float weights as [experts, out, in]."""
    return [w.mT if experts.is_transposed else w for w in (experts.gate_up_proj, experts.down_proj)]


def our_products(experts, inputs, ids):
    layers, ids = (experts.gate_up_proj, experts.down_proj), ids.flatten().int()
    return lambda: [layer(x, ids) for layer, x in zip(layers, inputs, strict=True)]


def humming_products(layers, inputs, ids):
    """Sorting the tokens by expert is left out of Humming's time, but not out of ours."""
    from humming.testing.data import generate_moe_tensors
    from humming.tune import get_heuristics_config

    calls = []
    for layer, x in zip(layers, inputs, strict=True):
        tuning = get_heuristics_config(layer.humming_config, ids.numel(), gemm_type="indexed")
        routing = generate_moe_tensors(ids, layer.num_experts, "indexed", tuning["block_shape"][0])
        options = dict(zip(("sorted_ids", "expert_ids", "num_tokens_padded"), routing[2:]))  # noqa: B905
        options |= {"compute_config": {"gemm_type": "indexed"}, "tuning_config": tuning}
        calls.append(partial(layer, x, top_k=ids.numel() // len(x), **options))
    return lambda: [call() for call in calls]


def first_products(experts, inputs, ids):
    """The first token's rows of both products, from the float weights."""
    (up, down), top = stacks(experts), ids[0]
    return up[top] @ inputs[0][0], (down[top] @ inputs[1][: len(top), :, None])[..., 0]


def one_race(testbed, experts, quantized, hummings, tokens, top_k):
    """Each call has its own routing, so that few tokens do not find their experts in the cache."""
    count, hidden, inner = stacks(experts)[1].shape
    x, middle = (
        testbed.tensor(testbed.random(*s)) for s in ((tokens, hidden), (tokens * top_k, inner))
    )
    turns = max(2, min(16, 2 * count // (tokens * top_k)))
    if testbed.device.type == "cpu":
        routes = list(torch.randperm(count).view(-1, 1, top_k).expand(-1, tokens, -1))
    else:
        routes = [torch.rand(tokens, count, device=x.device).topk(top_k)[1] for _ in range(turns)]
    shares = x.new_full((tokens, top_k), 1 / top_k)
    modules = dict(implementations(experts)) | quantized
    if tokens > 64:  # batched_mm would copy a weight for every token
        del modules["transformers batched_mm"]
    makers = {n: lambda ids, m=m: partial(m, x, ids, shares) for n, m in modules.items()}
    if testbed.device.type == "cuda":
        for label, module in quantized.items():
            makers[f"{label} products"] = partial(our_products, module, (x, middle))
        for label, layers in hummings.items():
            makers[f"humming {label}"] = partial(humming_products, layers, (x, middle))
    whole, parts = experts(x, routes[0], shares), first_products(experts, (x, middle), routes[0])
    calls, records = {}, {}
    for name, make in makers.items():
        records[name] = {"name": name, "rows": tokens}
        if name.startswith("humming"):
            records[name]["scheme"] = f"{name.removeprefix('humming ')} products"
        try:
            y = make(routes[0])()
        except Exception as error:
            if not name.startswith(("humming", "transformers")):
                raise
            records[name]["problem"] = f"refused: {error!s:.80}"
            continue
        pairs = [(y, whole)] if name in modules else zip(y, parts, strict=True)
        error = max(distance(found[: len(expected)], expected) for found, expected in pairs)
        if error <= TOLERANCE:
            calls[name], records[name]["error"] = [make(ids) for ids in routes], error
        else:
            records[name]["problem"] = f"wrong: off by {error:.2g}"
    times = bench.time_calls(testbed, calls, eager=["transformers eager"])
    return [record | times.get(name, {}) for name, record in records.items()]


def measure(testbed, model, labels, rows):
    kind, count, top_k, hidden, inner = MODELS[model]
    on_cpu = testbed.device.type == "cpu"
    if on_cpu:  # one token's work does not depend on how many experts it leaves alone
        count = 2 * top_k
    experts = float_experts(testbed, kind, count, hidden, inner)
    quantized, hummings = {}, {}
    for label in labels:
        holder = torch.nn.ModuleDict({"experts": copy.deepcopy(experts)})
        spec = {"quantization": SCHEMES[label], "algorithm": "rtn"}  # as fast to run, quick to make
        quantized[label] = qr.quantize(holder.bfloat16(), spec).to(testbed.like.dtype).experts
        if not on_cpu and importlib.util.find_spec("humming"):
            scheme, dtype = quantized[label].down_proj.quant_method.scheme, testbed.like.dtype
            try:
                hummings[label] = [
                    humming_layer(w.contiguous(), scheme, dtype) for w in stacks(experts)
                ]
            except Exception as error:
                print(f"humming {label} refuses {model}: {error!r:.200}")
    for tokens in rows or ((1,) if on_cpu else (1, 4, 16, 64, 512, 4096)):
        for record in one_race(testbed, experts, quantized, hummings, tokens, top_k):
            yield record | {"model": model}


def main():
    options = parser(__doc__)
    options.add_argument("--models", nargs="+", choices=MODELS)
    options.add_argument("--schemes", nargs="+", choices=SCHEMES, default=list(SCHEMES))
    options.add_argument("--rows", nargs="+", type=int)
    args = options.parse_args()
    testbed, records = bench.Testbed("torch", args.device, args.dtype), []
    on_cpu = testbed.device.type == "cpu"
    torch.manual_seed(0)
    with testbed.inference():
        for model in args.models or list(MODELS)[: 1 if on_cpu else None]:
            records += measure(testbed, model, args.schemes, args.rows)
    targets = CPU_TARGETS if on_cpu else GPU_TARGETS
    if off_hopper(testbed):
        targets = off_hopper_targets(tuple(SCHEMES), ("transformers",))
    report(testbed, targets, records, args.json)


if __name__ == "__main__":
    main()
