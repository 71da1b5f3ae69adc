# The public names. Type checkers read this file, and so does the package when it is imported.

from .api.corrupt import corrupt as corrupt
from .api.explain import explain as explain
from .api.harden import harden as harden
from .api.humaneval import HumanEval as HumanEval
from .api.inject import inject as inject
from .api.load_task import load_task as load_task
from .api.models import load_model as load_model
from .api.report import report as report
from .api.risk import risk as risk
from .api.run import Run as Run
from .api.run import load as load
from .api.scan import scan as scan
from .api.seals import check_seal as check_seal
from .api.seals import seal as seal
from .api.sweep import sweep as sweep
from .api.tape import tape as tape
from .api.tensors import tensors as tensors
from .api.train import train as train
from .api.transient import transient as transient
from .api.verify import verify as verify
from .api.worst_case import worst_case as worst_case
from .backends.lookup.torch_dwn import from_torch_dwn as from_torch_dwn
from .errors import BitflipError as BitflipError
from .errors import BitflipWarning as BitflipWarning
from .faults.flips import Flip as Flip
from .guard.findings import Alarm as Alarm
from .guard.findings import Finding as Finding
from .guard.guard import Guard as Guard
from .guard.monitor import Monitor as Monitor
from .guard.scrubber import Scrubber as Scrubber
from .tasks.anomaly import Anomaly as Anomaly
from .tasks.classification import Classification as Classification
from .tasks.detection.task import Detection as Detection
from .tasks.language.lm_eval import LMEval as LMEval
from .tasks.language.perplexity import Perplexity as Perplexity
from .tasks.regression import Regression as Regression
from .tasks.score import Score as Score
from .tasks.segmentation import Segmentation as Segmentation

__version__: str
