"""Engines: requests in, tokens and activations out."""
