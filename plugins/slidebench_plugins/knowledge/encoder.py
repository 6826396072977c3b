"""Mean-pooled vectors from a text or protein model."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import cosine_similarity, normalize
from torch.nn.utils.rnn import pad_sequence

from slidebench.models.device import half_types, is_out_of_memory, pick_device
from slidebench.progress import log
from slidebench_plugins.knowledge.pretrained import load
from slidebench_plugins.knowledge.wording import TEXT_TOKENS

_MIN_COSINE = 0.999
_CHECKED_ITEMS = 6
_TOKENIZED_AT_ONCE = 512
_BATCH_TOKENS = {"cpu": 1024, "mps": 8192, "cuda": 32_768}


class Encoder:
    """Text is pooled over all tokens and normalised, as sentence-transformers does it.
    A protein is pooled over its residues only."""

    def __init__(self, folder: Path, is_protein: bool, device: str) -> None:
        self.is_protein = is_protein
        self.device = pick_device(device)
        self.tokenizer, model = load(folder, "AutoModel", torch.float32)
        self.model = model.to(self.device)

    def batches(self, items: Sequence[str]) -> Iterator[tuple[list[int], NDArray[np.float32]]]:
        """Places in `items`, and their vectors. Like lengths go together, to spare padding."""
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
        lengths = torch.tensor([len(each) for each in tokens], device=self.device)[:, None]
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
