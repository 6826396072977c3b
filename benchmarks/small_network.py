"""The `finetune` protocol on a network that is small enough to train thousands of times."""

from dataclasses import replace

import numpy as np
import torch
from torch import nn

from slidebench import TrainingData
from slidebench.features.bags import StoredBag
from slidebench.training.cases import BagStore, StoredCases
from slidebench.training.context import TrainContext
from slidebench.training.loop import Finetuner
from slidebench_plugins.protocols import finetune

HIDDEN = 16
SCHEDULE = {"epochs": 8, "min_batches": 3, "learning_rate": 0.03, "patience": 3}


class Network(nn.Sequential):
    def forward_batch(self, cases):
        return self(torch.cat([bag.features for (bag,) in cases]))


class OneTileBags:
    """Stands in for the cache: a unit's only slide is named by its row."""

    def __init__(self, embeddings: np.ndarray) -> None:
        self.embeddings = embeddings

    def load(self, row):
        return StoredBag(self.embeddings[row : row + 1])


def cases_of(embeddings: np.ndarray) -> StoredCases:
    store, count = BagStore([OneTileBags(embeddings)], False, torch.float32, 10**9), len(embeddings)
    return StoredCases(store, [(row,) for row in range(count)], np.ones(count, np.intp))


def fine_tune(data: TrainingData, tested: np.ndarray) -> np.ndarray:
    torch.set_num_threads(1)
    context = TrainContext(torch.device("cpu"), torch.float32, data.seed)

    def start() -> nn.Module:
        with context.seeded(1):
            return Network(nn.Linear(data.embeddings.shape[1], HIDDEN), nn.ReLU())

    finetuning = Finetuner(cases_of(data.embeddings), start, context)
    return finetune.finetune_encoder(replace(data, finetuning=finetuning), **SCHEDULE)(
        cases_of(tested)
    )
