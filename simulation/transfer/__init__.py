"""Transfer: what the declarations cost a model that the players did not optimise against."""
