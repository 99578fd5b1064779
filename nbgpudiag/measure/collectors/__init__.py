"""The sources of measurements. Each runs one subsystem through a run, and adds its results to the record."""

from nbgpudiag.measure.collectors.base import Collector
from nbgpudiag.measure.collectors.gpu import GpuCollector
from nbgpudiag.measure.collectors.limits import LimitsCollector
from nbgpudiag.measure.collectors.loading import LoadingCollector
from nbgpudiag.measure.collectors.loop import LoopCollector
from nbgpudiag.measure.collectors.program import ProgramCollector
from nbgpudiag.measure.collectors.stacks import StackCollector

# Each method is called on the collectors in this order, so one may rely on those above it.
COLLECTORS: tuple[type[Collector], ...] = (
    LimitsCollector,
    ProgramCollector,
    LoopCollector,
    StackCollector,
    LoadingCollector,
    GpuCollector,
)
