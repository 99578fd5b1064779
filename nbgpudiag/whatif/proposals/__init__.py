"""The edits that a button proposes for a blamed line."""
