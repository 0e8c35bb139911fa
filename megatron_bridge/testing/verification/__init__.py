"""The implementation of `verify`: reruns a shrunken recipe in several layouts, and compares."""
