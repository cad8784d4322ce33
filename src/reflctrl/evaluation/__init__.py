"""Questions and traces to measure or fit with."""
