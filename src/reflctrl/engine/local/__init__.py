"""The in-process engine: batching, a cache and fast operators around a transformers model."""
