"""Thinking tags, steps and reflection labels: text and token ids, no model."""
