"""megatron-hooks schema"""

import json


def schema() -> None:
    """Print the JSON Schema of a recipe file, for an editor to complete and check with."""
    from megatron_bridge import hooks, losses
    from megatron_bridge.config.json_schema import recipe_schema

    print(json.dumps(recipe_schema(hooks.BUILT_IN, losses.BUILT_IN), indent=2))
