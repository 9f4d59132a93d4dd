"""An OpenAI-compatible server that behaves as a profile says."""
