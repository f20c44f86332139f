"""From a caller's text to prompt ids, and from verified tokens back to text."""
