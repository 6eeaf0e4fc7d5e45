"""One inference decoder for every family, over the weights of a loaded model."""
