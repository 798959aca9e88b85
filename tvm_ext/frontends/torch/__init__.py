"""PyTorch: exporting a model, walking its graph, and converting its operators."""
