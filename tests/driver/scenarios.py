"""What the tests run in the stand-in's process. Each returns what the driver or Triton saw."""

import json
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

from triton import knobs

import fusedformer as ff
from driver.cases import call, zeros
from driver.catalog import CASES
from driver.stand_in import cuda, launches_on_new_inputs, take_log
from fusedformer.kernels.runtime import device, launch
from fusedformer.kernels.runtime.replay.api import clear_replays


@ff.backend("triton")
def ours_and_tritons(name):
    run = CASES[name]()
    take_log()
    with launch.record_launches() as launches:
        run()
    ours = take_log()
    for each in launches:
        each.kernel[(each.programs,)](*each.args, **each.options)
    return ours, take_log()


@ff.backend("triton")
def direct_and_replayed(name):
    """The two logs, and how many launches of the second were not replayed."""
    with ff.record_paths():  # This pauses replays.
        direct = launches_on_new_inputs(CASES[name])
    clear_replays()
    for _ in range(3):
        launches_on_new_inputs(CASES[name])
    with mock.patch.object(launch, "run", wraps=launch.run) as run:
        return direct, launches_on_new_inputs(CASES[name]), run.call_count


@ff.backend("triton")
def plain_and_dependent(name):
    """The driver's two logs, and the PTX of each kernel that was launched as a dependent."""
    run = CASES[name]()
    take_log()
    run()
    plain = take_log()
    with device.dependent_launches(), launch.record_launches() as launches:
        run()
    return plain, take_log(), [launch.compiled_for(each, None).asm["ptx"] for each in launches]


@ff.backend("triton")
def first_calls_together(threads):
    """The kernels that were launched. Like a server's, the threads are new and have no CUDA context yet."""
    run, together = CASES["encoder layer"](), threading.Barrier(threads)

    def serve(_):
        cuda().cuCtxSetCurrent(1)  # On a GPU, PyTorch's first product does this.
        together.wait()
        run()

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(serve, range(threads)))
    return [line.split()[0] for line in take_log()]


@ff.backend("triton")
def heard_by_launch_hooks(calls):
    """The names that each hook heard and that the driver saw, once the call has been recorded for replay."""
    entered, left, run = [], [], CASES["rotary"]()
    for _ in range(3):
        run()
    take_log()
    hooks = [(knobs.runtime.launch_enter_hook, entered), (knobs.runtime.launch_exit_hook, left)]
    with mock.patch.object(hooks[0][0], "calls", []), mock.patch.object(hooks[1][0], "calls", []):
        for chain, names in hooks:
            chain.add(lambda metadata, names=names: names.append(metadata.get()["name"]))
        for _ in range(calls):
            run()
    return entered, left, [line.split()[0] for line in take_log()]


@ff.backend("triton")
def heard_by_jit_hooks():
    """The kernels that the hooks before and after a compilation heard of."""
    heard = []

    def hook(*, compile, **others):
        heard.append(json.loads(compile["specialization_data"])["name"].split(".")[-1])

    with knobs.runtime.scope():
        knobs.runtime.jit_cache_hook = knobs.runtime.jit_post_compile_hook = hook
        call(ff.add_norm, zeros(3, 48))()
    return heard


def why_triton_cannot_start():
    with warnings.catch_warnings(record=True) as caught:
        return device.why_triton_cannot_start(), [str(each.message) for each in caught]
