"""Best-response solvers: the quadratic program in cvxpy, and its compiled equivalent."""
