"""What guarding a model takes in any framework."""
