"""From a picture as a row has it to the tokens that stand for it, and the patches of a batch."""
