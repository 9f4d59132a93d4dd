"""The request path: one OpenAI-compatible address in front of every model's replicas."""
