"""Fitting a direction to a model."""
