"""Trust-driven privacy. Equation and section numbers are those of Bunea's thesis."""
