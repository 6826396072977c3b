"""A Hugging Face chat model on this machine."""

from collections.abc import Generator, Sequence
from typing import Any

import torch

from slidebench.errors import UserError
from slidebench.models.device import half_types, pick_device
from slidebench_plugins.knowledge.pretrained import load, model_folder
from slidebench_plugins.knowledge.replies import without_reasoning

_AT_ONCE = 8
# A greedy reply that does not end is either reasoning, which needs more room, or stuck in a loop.
_ATTEMPTS: tuple[tuple[int, dict[str, Any]], ...] = (
    (512, {"do_sample": False}),
    (4096, {"do_sample": True, "temperature": 0.8, "no_repeat_ngram_size": 8}),
)


def answers(
    name: str, prompts: Sequence[str], device_name: str
) -> Generator[tuple[str, str], None, None]:
    """Each prompt whose reply came to an end, with its answer."""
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
    """Each reply's tokens, or None for one that was cut off."""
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
