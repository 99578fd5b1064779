"""The rules, one in each file. To add one, give it a `FindingKind`, write its file and list it in `RULES`.

A rule imports no other rule: what several of them share is in the modules beside this package.
"""

from nbgpudiag.diagnose.rule import Rule, Tier
from nbgpudiag.diagnose.rules import (
    communication,
    cpu_limit,
    debug_mode,
    evaluation,
    gpu_unused,
    healthy,
    host_code,
    host_code_in_trace,
    launch_bound,
    loader_overhead,
    memory_growth,
    outside_loop,
    python_loop,
    recompiling,
    shared_gpu,
    slow_loading,
    slow_storage,
    slow_transfer,
    slowdown,
    straggler,
    sync_stall,
    throttled,
    unexplained,
    unused_batch,
    worker_restarts,
)

# The order of this list has no effect.
RULES: tuple[Rule, ...] = (
    Rule(gpu_unused.gpu_unused, Tier.MISTAKE),
    Rule(unused_batch.unused_batch, Tier.MISTAKE),
    Rule(debug_mode.debug_mode, Tier.MISTAKE),
    Rule(recompiling.mostly_recompiling, Tier.MISTAKE),
    Rule(straggler.straggler, Tier.WARNING),
    Rule(slowdown.slowdown, Tier.WARNING),
    Rule(memory_growth.memory_growth, Tier.WARNING),
    Rule(evaluation.evaluation, Tier.EVALUATION),
    Rule(cpu_limit.cpu_limit, Tier.CAUSE),
    Rule(slow_storage.slow_storage, Tier.CAUSE),
    Rule(loader_overhead.loader_overhead, Tier.CAUSE),
    Rule(slow_loading.slow_loading, Tier.CAUSE),
    Rule(worker_restarts.worker_restarts, Tier.CAUSE),
    Rule(slow_transfer.slow_transfer, Tier.CAUSE),
    Rule(sync_stall.sync_stall, Tier.CAUSE),
    Rule(recompiling.recompiling, Tier.CAUSE),
    Rule(python_loop.python_loop, Tier.CAUSE),
    Rule(launch_bound.launch_bound, Tier.CAUSE),
    Rule(shared_gpu.shared_gpu, Tier.CAUSE),
    Rule(throttled.throttled, Tier.CAUSE),
    Rule(host_code.host_code, Tier.CAUSE),
    Rule(host_code_in_trace.host_code_in_trace, Tier.CAUSE),
    Rule(communication.communication, Tier.CAUSE),
    Rule(outside_loop.outside_loop, Tier.OUTSIDE_LOOP),
    Rule(healthy.healthy, Tier.NO_CAUSE),
    Rule(unexplained.unexplained, Tier.NO_CAUSE),
)
