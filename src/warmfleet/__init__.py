"""warmfleet keeps a self-hosted LLM fleet inside its latency objective for the least money."""
