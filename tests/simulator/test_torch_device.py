"""What CUDA refuses and does. On the simulated device, this shows that it is as strict."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import run_python

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: x + torch.ones(2, 2), "same device"),
        (lambda x: x + torch.zeros_like(x, device="cpu"), "same device"),
        (lambda x: x * torch.tensor([1.0, 2.0]), "same device"),
        (lambda x: torch.nn.Linear(2, 2)(x), "same device"),
        (lambda x: torch.ones(3)[x.long()], "same device"),
        (lambda x: x.numpy(), "numpy"),
        (lambda x: x.int() @ x.int(), "not implemented"),
    ],
)
def test_mistakes_are_refused_in_any_thread(mistake, message):
    x = torch.ones(2, 2, device="cuda")
    with ThreadPoolExecutor(1) as pool, pytest.raises((RuntimeError, TypeError), match=message):
        pool.submit(mistake, x).result()


def test_results_copies_and_gradients_stay_on_their_device():
    host = torch.ones(2, 3, requires_grad=True)
    layer = copy.deepcopy(torch.nn.Linear(3, 4).cuda())
    y = layer(host.cuda())[:, 1:].gather(1, torch.tensor([[0], [2]], device="cuda"))
    y.sum().backward()
    hot = torch.nn.functional.one_hot(y.argmax(0), 2)
    assert all(t.is_cuda for t in (y, hot, copy.deepcopy(hot), y.half(), layer.weight.grad))
    assert host.grad.is_cpu and torch.equal(host.grad, layer.weight[[1, 3]].cpu())


def test_a_graph_does_its_work_only_when_replayed():
    x, graph = torch.ones(2, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        x += 1
        y = 3 * x
    assert x.tolist() == [1, 1]
    graph.replay()
    graph.replay()
    assert y.tolist() == [9, 9]


def test_autocast_narrows_only_the_gpus_products():
    x = torch.ones(2, 2)
    with torch.autocast("cuda", torch.bfloat16):
        assert (x.cuda() @ x.cuda()).dtype == torch.bfloat16
        assert (x @ x).dtype == torch.float32
        with torch.autocast("cuda", enabled=False):
            assert (x.cuda() @ x.cuda()).dtype == torch.float32


def test_the_host_cannot_wait_during_a_capture():
    """In a process of its own, which a failed capture may leave unusable."""
    program = """
import torch
x = torch.ones(1, device="cuda")
try:
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        x.item()
except RuntimeError as error:
    print(error)
"""
    assert "captur" in run_python("-c", program)
