"""Pictures and sound as Unified-IO 2's encoder is given them."""
