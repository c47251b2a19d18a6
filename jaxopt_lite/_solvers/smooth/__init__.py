"""Methods for smooth functions, with at most bounds."""
