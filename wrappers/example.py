"""The toy problem of the PyTorch examples. It runs on a CPU, so that they work in the sandbox."""

import argparse
import hashlib
import os

import torch


def arguments():
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--step-s", type=float, default=0.05, help="a pause that stands in for a real model's work")
    return parser.parse_args()


def dataset():
    points = torch.linspace(-3, 3, 320).unsqueeze(1)
    return [{"x": x, "labels": torch.sin(x)} for x in points]


def network():
    return torch.nn.Sequential(torch.nn.Linear(1, 32), torch.nn.Tanh(), torch.nn.Dropout(0.1), torch.nn.Linear(32, 1))


def show_weights(model):
    weights = torch.cat([parameter.detach().flatten() for parameter in model.parameters()])
    if os.environ.get("RANK", "0") == "0":
        print(f"finished; weights {hashlib.sha256(weights.numpy().tobytes()).hexdigest()[:16]}", flush=True)
