"""Vision towers, each with its projector: from a picture's cells to the decoder's states."""
