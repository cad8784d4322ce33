"""OpenAI's chat APIs over the engine, and a playground."""
