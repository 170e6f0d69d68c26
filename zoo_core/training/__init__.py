"""Training recipes, and the initial network of a recipe."""
