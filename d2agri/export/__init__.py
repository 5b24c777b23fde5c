"""Export of a model to an ONNX file that uses only standard operators."""
