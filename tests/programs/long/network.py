import hashlib

import torch

torch.manual_seed(1)
torch.set_num_threads(1)


class Noisy(torch.utils.data.Dataset):
    """Twenty batches of four."""

    def __init__(self):
        self.features = torch.randn(80, 4)

    def __len__(self):
        return len(self.features)

    def __getitem__(self, index):
        return {"x": self.features[index] + 0.1 * torch.randn(4), "labels": self.features[index].sum().sin()[None]}


def layers():
    return torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.Tanh(), torch.nn.Dropout(0.2), torch.nn.Linear(16, 1))


def weights(model):
    return hashlib.sha256(b"".join(it.numpy().tobytes() for it in model.state_dict().values())).hexdigest()
