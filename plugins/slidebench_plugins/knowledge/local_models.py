"""Hugging Face models that run on this machine: a chat model, and text and protein encoders."""

from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import cosine_similarity, normalize
from torch.nn.utils.rnn import pad_sequence

from slidebench import UserError
from slidebench.toolkit import log
from slidebench.training import half_types, is_out_of_memory, pick_device
from slidebench_plugins.knowledge.pretrained import load, model_folder
from slidebench_plugins.knowledge.wording import TEXT_TOKENS, without_reasoning

_AT_ONCE = 8
# A greedy reply that does not end is either reasoning, which needs more room, or stuck in a loop.
_ATTEMPTS: tuple[tuple[int, dict[str, Any]], ...] = (
    (512, {"do_sample": False}),
    (4096, {"do_sample": True, "temperature": 0.8, "no_repeat_ngram_size": 8}),
)

_MIN_COSINE = 0.999
_CHECKED_ITEMS = 6
_TOKENIZED_AT_ONCE = 512
_BATCH_TOKENS = {"cpu": 1024, "mps": 8192, "cuda": 32_768}


def answers(
    name: str, prompts: Sequence[str], device_name: str
) -> Generator[tuple[str, str], None, None]:
    """Yields each prompt whose reply came to an end, with its answer."""
    device = pick_device(device_name)
    dtype = next(iter(half_types(device, "bfloat16")), torch.float32)
    tokenizer, model = load(model_folder(name, "llm"), "AutoModelForCausalLM", dtype)
    if not tokenizer.chat_template:
        raise UserError(f"llm: {name} has no chat template. Choose an instruction-tuned model.")
    model.to(device)
    tokenizer.padding_side = "left"
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    waiting = sorted(prompts, key=len)
    for tokens, decoding in _ATTEMPTS:
        unfinished = []
        for at in range(0, len(waiting), _AT_ONCE):
            batch = waiting[at : at + _AT_ONCE]
            replies = _generate(tokenizer, model, batch, tokens, decoding)
            for prompt, reply in zip(batch, replies, strict=True):
                if reply is None:
                    unfinished.append(prompt)
                else:
                    yield prompt, _answer_in(reply, tokenizer)
        waiting = unfinished


def _generate(
    tokenizer: Any, model: Any, prompts: Sequence[str], tokens: int, decoding: dict[str, Any]
) -> list[list[int] | None]:
    """Returns each reply's tokens, or None for one that was cut off."""
    inputs = tokenizer.apply_chat_template(
        [[{"role": "user", "content": prompt}] for prompt in prompts],
        add_generation_prompt=True,
        enable_thinking=False,
        padding=True,
        return_dict=True,
        return_tensors="pt",
    ).to(model.device)
    start = inputs["input_ids"].shape[1]
    if context := getattr(model.config, "max_position_embeddings", None):
        tokens = max(1, min(tokens, context - start))
    stated = model.generation_config.eos_token_id
    ends = {*(stated if isinstance(stated, list) else [stated]), tokenizer.eos_token_id} - {None}
    written = model.generate(
        **inputs,
        max_new_tokens=tokens,
        eos_token_id=sorted(ends),
        pad_token_id=tokenizer.pad_token_id,
        **decoding,
    )
    return [
        next((reply[:at] for at, token in enumerate(reply) if token in ends), None)
        for reply in written[:, start:].tolist()
    ]


def _answer_in(reply: list[int], tokenizer: Any) -> str:
    # Special tokens go last, since some models mark their reasoning with them.
    answer = without_reasoning(tokenizer.decode(reply))
    for token in tokenizer.added_tokens_decoder.values():
        if token.special:
            answer = answer.replace(token.content, "")
    return answer.strip()


class Encoder:
    """Text is pooled over all tokens and normalised, as sentence-transformers does it.
    A protein is pooled over its residues only."""

    def __init__(self, folder: Path, is_protein: bool, device: str) -> None:
        self.is_protein = is_protein
        self.device = pick_device(device)
        self.tokenizer, model = load(folder, "AutoModel", torch.float32)
        self.model = model.to(self.device)

    def batches(self, items: Sequence[str]) -> Iterator[tuple[list[int], NDArray[np.float32]]]:
        """Yields places in `items` and their vectors. Like lengths go together, to pad less."""
        tokens = self.tokenize(items)
        order = sorted(range(len(items)), key=lambda place: -len(tokens[place]))
        spread = order[:: -(-len(order) // _CHECKED_ITEMS)]
        dtype = self._fastest_faithful_type([tokens[place] for place in spread])
        budget, done = _BATCH_TOKENS[self.device.type], 0
        while done < len(order):
            places = order[done : done + max(1, budget // len(tokens[order[done]]))]
            try:
                vectors = self.pool([tokens[place] for place in places], dtype)
            except RuntimeError as error:
                if len(places) == 1 or not is_out_of_memory(error):
                    raise
                budget //= 2
                continue
            done += len(places)
            yield places, vectors.numpy()

    def tokenize(self, items: Sequence[str]) -> list[torch.Tensor]:
        limit = {} if self.is_protein else {"truncation": True, "max_length": TEXT_TOKENS}
        return [
            torch.tensor(ids)
            for at in range(0, len(items), _TOKENIZED_AT_ONCE)
            for ids in self.tokenizer(list(items[at : at + _TOKENIZED_AT_ONCE]), **limit).input_ids
        ]

    @torch.inference_mode()
    def pool(self, tokens: list[torch.Tensor], dtype: torch.dtype | None) -> torch.Tensor:
        ids = pad_sequence(tokens, True, self.tokenizer.pad_token_id or 0).to(self.device)
        lengths = torch.tensor([len(item) for item in tokens], device=self.device)[:, None]
        position = torch.arange(ids.shape[1], device=self.device)
        present = position < lengths
        with torch.autocast(self.device.type, dtype, enabled=dtype is not None):
            states = self.model(input_ids=ids, attention_mask=present.long()).last_hidden_state
        pooled = (position > 0) & (position < lengths - 1) if self.is_protein else present
        mean = (states.float() * pooled[..., None]).sum(1) / pooled.sum(1, keepdim=True)
        return (mean if self.is_protein else normalize(mean)).cpu()

    def _fastest_faithful_type(self, sample: list[torch.Tensor]) -> torch.dtype | None:
        if not (candidates := half_types(self.device, "float16")):
            return None
        exact = torch.cat([self.pool([tokens], None) for tokens in sample])
        for dtype in candidates:
            fast = torch.cat([self.pool([tokens], dtype) for tokens in sample])
            if cosine_similarity(exact, fast).min() > _MIN_COSINE:
                return dtype
        log.info("Half precision changes this model's vectors, so it runs in float32.")
        return None
