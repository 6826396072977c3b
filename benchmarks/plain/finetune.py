"""One epoch of ABMIL with a step a bag, then predictions for the other bags."""

from pathlib import Path

import numpy as np
import torch

from mil_epoch import usual_epoch
from plain.pool import read_bag
from slidebench import Bag
from slidebench.models.build import construct
from slidebench_plugins.slide_encoders import ABMIL


def main():
    names, labels, partitions = np.loadtxt(
        "labels.csv", str, delimiter=",", skiprows=1, unpack=True
    )
    files, is_training = np.array([Path("bags", f"{n}.h5") for n in names]), partitions == "train"
    width = read_bag(files[0]).shape[1]
    usual_epoch(files[is_training], labels[is_training].astype(int), width, "cpu")
    # The epoch keeps its model to itself. Another of the same shape takes as long.
    encoder = construct(ABMIL, ([width],), 0).eval()
    with torch.inference_mode():
        for file in files[~is_training]:
            encoder([Bag(torch.from_numpy(read_bag(file)))])
