"""The training loop, and the building, saving and evaluating around it. Internal."""
