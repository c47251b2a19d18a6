"""Methods for equations and fixed points."""
