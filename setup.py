"""The metadata is in pyproject.toml. This adds the one thing that it cannot say."""

from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithRecipes(build_py):
    """Recipes stand at the top of the repository, and inside the package once it is installed."""

    def run(self) -> None:
        super().run()
        if not self.editable_mode:
            self.copy_tree("recipes", str(Path(self.build_lib, "megatron_bridge", "recipes")))


setup(cmdclass={"build_py": BuildWithRecipes})
