"""Directions, controls, the sites in a model, and the rule that says where to steer."""
