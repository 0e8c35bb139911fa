"""Turns a recipe into a checked plan, before any rank starts and without torch."""
