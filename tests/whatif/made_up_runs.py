"""Records with chosen timings, for what is worked out from a record alone."""

from dataclasses import replace

from nbgpudiag.record.model import Gpu, Loader, Machine, Model, Record, Span, ThreadTime


def recorded(phases, busy=None, effort=None, cores=8, peak=2**30, **loader):
    """A hundred steps of 32 samples, with these seconds a step."""
    sampled, busy = ({name: 100 * seconds for name, seconds in part.items()} for part in (phases, busy or {}))
    span = Span("training", 0.0, sum(sampled.values()), 100, 3200, sampled, busy=busy, gpu_bytes=2**29)
    fed = Loader(
        "Rows", 32, 0, training=True, batches=100, samples=3200, passes=1, length=100, effort=effort, batch_bytes=2**16
    )
    return Record(
        span.seconds,
        spans=(span,),
        loaders=(replace(fed, **loader),),
        cards=(Gpu(0, "card", 2**34),),
        machine=Machine(cores=cores),
        model=Model("cuda:0", 10**6, gpu_peak_bytes=peak),
    )


COMPUTING = recorded({"data": 0.08, "backward": 0.002}, effort=ThreadTime(8.0, 8.0, 0.0, 100))
WAITING = recorded({"data": 0.08, "backward": 0.002}, effort=ThreadTime(8.0, 0.8, 0.0, 100), cores=2)
HEALTHY = recorded({"backward": 0.1}, {"backward": 0.1})
