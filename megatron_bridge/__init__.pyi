# The public names. `__init__.py` reads this list, and imports each name when it is first used.

from . import events as events
from .config.recipe import Recipe as Recipe
from .config.references import Code as Code
from .config.sections.base import Split as Split
from .config.units import Interval as Interval
from .config.units import Steps as Steps
from .convert.export import export_checkpoint as export_checkpoint
from .convert.generation import generate_text as generate_text
from .convert.named_weights import read_weights as read_weights
from .core.batch import Batch as Batch
from .core.bus import HookError as HookError
from .core.hook import Hook as Hook
from .core.layer_context import LayerContext as LayerContext
from .core.model_context import ModelContext as ModelContext
from .core.parameter_state import ParameterState as ParameterState
from .core.precision import DType as DType
from .core.precision import Precision as Precision
from .core.progress import Progress as Progress
from .core.progress import Rollback as Rollback
from .core.progress import SavedCheckpoint as SavedCheckpoint
from .core.progress import Source as Source
from .core.run import Activity as Activity
from .core.run import ExportFormat as ExportFormat
from .core.run import Ranks as Ranks
from .core.run import Reduction as Reduction
from .core.run import Run as Run
from .core.run import State as State
from .core.run import TrainingPass as TrainingPass
from .core.split_linear import SplitLinear as SplitLinear
from .errors import InputError as InputError
from .errors import RecipeError as RecipeError
from .errors import SaveError as SaveError
from .placement import Placement as Placement
from .storage.locations import RemotePath as RemotePath
from .training.evaluation.checkpoint import evaluate_checkpoint as evaluate_checkpoint
from .training.result import Result as Result
from .training.trainer import Trainer as Trainer

__version__: str
