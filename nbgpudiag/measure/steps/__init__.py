"""Finding and counting the steps of the user's loop."""
