"""`explain`: where a model's time goes under a plan, and what to do about the rest."""
