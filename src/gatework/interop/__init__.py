"""Integration with `torch.compile`, `torch.export` and ONNX."""
