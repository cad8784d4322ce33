"""From a model and questions to a direction with a gate and levels of effort."""
