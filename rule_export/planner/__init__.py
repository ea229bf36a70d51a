"""Plans a graph: a policy says what pays, and the planner what is legal and in which order."""
