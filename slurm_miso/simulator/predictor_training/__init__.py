"""Fits the predictor, with PyTorch. Nothing else in the package needs this."""
