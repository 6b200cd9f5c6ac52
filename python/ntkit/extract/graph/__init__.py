"""The general route, which reads the factors from a model's autograd graph and checks them."""
