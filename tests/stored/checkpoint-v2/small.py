import torch

from slidebench import Pretraining, SlideEncoderSpec


class Encoder(torch.nn.Linear):
    def __init__(self, widths):
        super().__init__(widths[0], 4)

    def forward(self, bags):
        return super().forward(bags[0].features.mean(0))


class Objective(torch.nn.Module):
    def __init__(self, encoder, data):
        super().__init__()
        self.encoder = encoder

    def forward(self, rows, cases):
        return torch.stack([self.encoder(case) for case in cases]).square().mean()


SPEC = SlideEncoderSpec(
    name="small",
    build=Encoder,
    from_scratch=True,
    pretrain=Pretraining(build=Objective, options={"epochs": 1}),
)
