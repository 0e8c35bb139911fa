"""megatron-hooks schema"""

import json


def schema() -> None:
    """Print the JSON Schema of a recipe file, for an editor to complete and check with."""
    from megatron_bridge.config.json_schema import recipe_schema
    from megatron_bridge.hooks import BUILT_IN

    print(json.dumps(recipe_schema(BUILT_IN), indent=2))
