"""What the importers of ONNX and PyTorch share: those frameworks' operations, in terms of `gemmc.ops`."""
