"""Greedy decoding of a transformers model."""

from collections.abc import Callable
from typing import Any

import torch

from qregistry.errors import QuantizationError


class _Streamer:
    def __init__(self, emit: Callable[[int], None]) -> None:
        self.emit, self.past_prompt = emit, False

    def put(self, tokens: torch.Tensor) -> None:
        if self.past_prompt:
            self.emit(int(tokens))
        self.past_prompt = True

    def end(self) -> None:
        pass


def generate(
    model: Any, prompt: list[int], max_new_tokens: int, emit: Callable[[int], None]
) -> None:
    if not (hasattr(model, "can_generate") and model.can_generate()):
        raise QuantizationError(f"a {type(model).__name__} does not generate text")
    ids = torch.tensor([prompt], device=model.device)
    with torch.inference_mode():
        model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=max_new_tokens,
            do_sample=False,
            num_beams=1,
            streamer=_Streamer(emit),
        )
