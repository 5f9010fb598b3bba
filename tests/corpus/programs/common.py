"""What the corpus's programs share. None of them is part of the product."""

import hashlib

import torch


def table(rows=48):
    generator = torch.Generator().manual_seed(1)
    features = torch.randn(rows, 4, generator=generator)
    return features, features.sum(1, keepdim=True).sin()


class Noisy(torch.utils.data.Dataset):
    """With a random augmentation."""

    def __init__(self, rows=48):
        self.features, self.labels = table(rows)

    def __len__(self):
        return len(self.features)

    def __getitem__(self, index):
        return {"x": self.features[index] + 0.1 * torch.randn(4), "labels": self.labels[index]}


def network():
    layers = torch.nn.Linear(4, 16), torch.nn.BatchNorm1d(16), torch.nn.Tanh(), torch.nn.Dropout(0.2)
    return torch.nn.Sequential(*layers, torch.nn.Linear(16, 1))


def loss_of(model, batch):
    return torch.nn.functional.mse_loss(model(batch["x"]), batch["labels"])


def weights(state):
    state = state.state_dict() if hasattr(state, "state_dict") else state
    return hashlib.sha256(b"".join(it.detach().cpu().numpy().tobytes() for it in state.values())).hexdigest()[:16]
