"""A language-model trainer on Megatron-Core whose loop emits typed events.

The public API is the `__all__` of this package and of `events`, `families`, `hooks`, `losses`,
`optimizers` and `testing`, with those classes' members that have no underscore. Every other module
is internal.

Importing this package is instant: each name loads when first used, and torch when a run starts.
"""

import lazy_loader

__version__ = "0.1.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
