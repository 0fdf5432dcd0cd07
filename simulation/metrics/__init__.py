"""The metric catalogue, cohorts and confidence intervals."""
