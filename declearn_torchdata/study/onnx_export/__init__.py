"""A finished run's model as one ONNX file, which takes raw values and answers as `predict` does."""
