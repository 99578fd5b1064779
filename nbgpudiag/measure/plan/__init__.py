"""Reading how long the training loop is meant to go on, from the stack of a backward pass."""
