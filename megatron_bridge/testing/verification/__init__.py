"""The machinery of `verify`: reruns a small recipe in several ways, and compares."""
