"""Backends that run a network with PyTorch or ONNX Runtime."""
