"""megatron-hooks schema"""

import json
import sys
from contextlib import redirect_stdout


def schema() -> None:
    """Print the JSON Schema of a recipe file, for an editor to complete and check with."""
    from megatron_bridge import losses
    from megatron_bridge.config.json_schema import recipe_schema
    from megatron_bridge.planning.hook_catalog import HookCatalog

    with redirect_stdout(sys.stderr):  # a package may print as it is imported
        hooks, problems = HookCatalog().load_all()
    for problem in problems:
        print(f"warning: {problem}", file=sys.stderr)
    print(json.dumps(recipe_schema(hooks, losses.BUILT_IN), indent=2))
