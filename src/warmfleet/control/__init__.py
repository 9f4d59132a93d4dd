"""The live loop, its stored state and its decision log."""
