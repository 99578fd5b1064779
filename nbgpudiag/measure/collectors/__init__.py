"""The sources of measurements. Each runs one subsystem through a run, and adds its results to the record."""

from nbgpudiag.measure.collectors.collector import Collector
from nbgpudiag.measure.collectors.compiling import CompileCollector
from nbgpudiag.measure.collectors.embedding_tables import EmbeddingCollector
from nbgpudiag.measure.collectors.frozen import FrozenCollector
from nbgpudiag.measure.collectors.gpu import GpuCollector
from nbgpudiag.measure.collectors.gpu_memory import MemoryCollector
from nbgpudiag.measure.collectors.graph_work import GraphWorkCollector
from nbgpudiag.measure.collectors.host_use import HostMemoryCollector
from nbgpudiag.measure.collectors.job_limits import LimitsCollector
from nbgpudiag.measure.collectors.loading import LoadingCollector
from nbgpudiag.measure.collectors.loop import LoopCollector
from nbgpudiag.measure.collectors.model_info import ModelCollector
from nbgpudiag.measure.collectors.planned_length import PlanCollector
from nbgpudiag.measure.collectors.python_loops import PythonLoopCollector
from nbgpudiag.measure.collectors.recomputing import RecomputationCollector
from nbgpudiag.measure.collectors.sequences import SequenceCollector
from nbgpudiag.measure.collectors.stacks import StackCollector

# Each method is called on the collectors in this order, so one may rely on those above it.
COLLECTORS: tuple[type[Collector], ...] = (
    LimitsCollector,
    ModelCollector,
    LoopCollector,
    StackCollector,
    GraphWorkCollector,
    PythonLoopCollector,
    FrozenCollector,
    CompileCollector,
    LoadingCollector,
    SequenceCollector,
    PlanCollector,
    GpuCollector,
    MemoryCollector,
    HostMemoryCollector,
    EmbeddingCollector,
    RecomputationCollector,
)
