"""From a recipe to a checked plan, before any rank starts and without torch. Internal."""
