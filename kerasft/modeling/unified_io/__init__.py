"""The layers that Unified-IO 2 has around its encoder and its decoder."""
