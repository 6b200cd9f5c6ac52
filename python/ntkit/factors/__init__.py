"""From a model and its inputs to each layer's features and backprops."""
