"""The runtime within Python: devices, saved models, timers, and what it refuses."""

import numpy as np
import pytest
import tvm
import tvm_ffi
from support import graphs, relative_error, serving
from support.opencl import python
from tvm import relax, s_tir, te

import tvm_ext
from tvm_ext import opencl
from tvm_ext.targets import opencl_devices


def doubling(threads, staged=0):
    """`2 * x` in one work-group. With `staged`, through so many floats of local memory."""
    x = te.placeholder((staged or threads,), name="x")
    y = te.compute((threads,), lambda i: x[i] + x[x.shape[0] - 1 - i], name="y")
    sch = s_tir.Schedule(te.create_prim_func([x, y]))
    group, item = sch.split(sch.get_loops("y")[0], [1, threads])
    sch.bind(group, "blockIdx.x")
    sch.bind(item, "threadIdx.x")
    if staged:
        sch.compute_at(sch.cache_read("y", 0, "shared"), item)
    limits = {"max_num_threads": threads, "max_threads_per_block": threads}
    built = tvm.tirx.build(sch.mod, {"kind": "opencl", **limits})
    sizes = (staged or threads, threads)
    return built, [tvm.runtime.tensor(np.ones(n, "float32"), opencl.device()) for n in sizes]


def test_a_model_runs_and_names_its_device(net):
    net.check(net.model.run(net.x))
    name = opencl.devices()[0].name
    assert net.model.device.device_name == name
    assert net.model.explain().startswith(f"target  {name} (OpenCL")


def test_a_saved_model_runs_on_the_device_that_is_named(net):
    loaded = tvm_ext.load(net.saved, device=opencl.devices()[0].name[:6].upper())
    net.check(loaded.run(net.x))
    assert loaded.explain() == net.model.explain()


def test_unchanged_tvm_code_runs_with_our_schedules_and_with_its_own():
    mod = graphs.module(relax.op.nn.relu, x=(3, 5))
    (x,) = graphs.inputs_for(mod)
    with tvm_ext.disabled():
        stock = tvm.compile(mod, "opencl")
    for executable in (tvm.compile(mod, "opencl"), stock):
        main = relax.VirtualMachine(executable, tvm.opencl())["main"]
        np.testing.assert_array_equal(main(tvm.runtime.tensor(x, tvm.opencl())).numpy(), x.clip(0))


def test_a_kernel_whose_name_is_too_long_for_a_file():
    def body(x):
        for _ in range(16):
            x = relax.op.negative(relax.op.abs(x))
        return x

    (layer,) = graphs.compile_checked(graphs.module(body, x=(5,)), "opencl").layers
    assert len(layer.name) > 255


def test_the_timer_reads_the_events_of_the_launches():
    built, tensors = doubling(4)
    before = opencl_devices.counters()["launches"]
    times = built.time_evaluator("main", opencl.device(), number=3, repeat=2)(*tensors).results
    assert len(times) == 2 and min(times) > 0
    assert opencl_devices.counters()["launches"] - before == 1 + 3 * 2
    assert tensors[1].numpy().tolist() == [2] * 4


@pytest.mark.parametrize("wish", [99, -1, "no such name"])
def test_an_unknown_device_lists_the_known_ones(wish):
    with pytest.raises(tvm_ext.Error, match=r"no OpenCL device .*\n.*Known: 0: "):
        tvm_ext.target("opencl", device=wish)


def test_options_for_opencl_are_refused_for_a_cpu():
    with pytest.raises(tvm_ext.Error, match="apply to GPUs"):
        tvm_ext.target("host", on_host="resize")
    with pytest.raises(tvm_ext.Error, match="host must be a CPU"):
        tvm_ext.target("mali", host="adreno")


def test_a_failed_build_shows_the_log_of_the_driver():
    hook = "tvm_callback_opencl_postproc"
    tvm_ffi.register_global_func(hook, lambda source, _: f"{source}\nno_such_type oops;")
    try:
        built, tensors = doubling(4)
    finally:
        tvm_ffi.remove_global_func(hook)
    with pytest.raises(tvm_ext.Error, match=r"(?s)could not build.*no_such_type.*--dump-code cl"):
        built(*tensors)


def test_a_work_group_beyond_the_limit():
    most = opencl.device().max_threads_per_block
    built, tensors = doubling(2 * most)
    with pytest.raises(tvm_ext.Error, match=rf"{2 * most} items, but .* \d+\.\n.*smaller work-"):
        built(*tensors)


def test_local_memory_beyond_the_limit():
    built, tensors = doubling(4, staged=opencl.device().max_shared_memory_per_block // 2)
    with pytest.raises(tvm_ext.Error, match=r"of local memory, but .*\nCompile for this device"):
        built(*tensors)


def test_a_buffer_beyond_the_limit():
    floats = opencl.devices()[0].max_buffer // 4 + 4
    with pytest.raises(tvm_ext.Error, match=r"beyond the limit of .*\nUse a smaller batch"):
        tvm.runtime.empty((floats,), "float32", opencl.device())
    with pytest.raises(tvm_ext.Error, match=r"needs a buffer of .*\nUse a smaller batch"):
        tvm_ext.compile(graphs.module(relax.op.exp, x=(4, floats // 4)), "opencl")


def test_a_kernel_that_multiplies_halves_runs_only_on_a_device_that_can():
    mod, x = (
        graphs.module(lambda x: graphs.conv(x, 8, 8), x=(1, 8, 5, 5)),
        graphs.random(1, 8, 5, 5),
    )
    model = tvm_ext.compile(mod, tvm_ext.target("mali", precision="float16"))
    if opencl.devices()[0].fp16:
        assert relative_error(model.run(x)[0], tvm_ext.compile(mod).run(x)[0]) < 2e-3
    else:
        with pytest.raises(tvm_ext.Error, match=r"float16, which .* lacks.\nCompile it for"):
            model.run(x)


def test_running_out_of_memory_and_forking_are_errors_that_can_be_survived():
    printed = python(
        """
import os, tvm, tvm_ext
from tvm_ext import opencl

device, held = opencl.device("Portable"), []
try:
    for _ in range(9):
        held.append(tvm.runtime.empty((2**27,), "uint8", device))
except tvm_ext.Error as error:
    print(len(held), error)
held.pop()
print(tvm.runtime.empty((2**27,), "uint8", device).shape[0], flush=True)
if os.fork() == 0:
    try:
        opencl.device()
    except tvm_ext.Error as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
""",
        POCL_MEMORY_LIMIT="1",
    )
    assert printed.startswith("8 ")
    for words in ("is out of memory", "release other models", f"\n{2**27}\n", '"spawn"'):
        assert words in printed


def test_everything_else_works_without_opencl(net, tmp_path):
    printed = python(
        """
import numpy as np, tvm, tvm_ext
from tvm_ext import cli

source, inputs, folder = sys.argv[1:]
np.save(f"{folder}/y.npy", tvm_ext.compile(source).run(np.load(inputs))[0])
tvm_ext.compile(source, "mali").save(f"{folder}/mali.so")
print("exists:", tvm.opencl().exist)
mali = tvm_ext.load(f"{folder}/mali.so")
for attempt in (lambda: tvm_ext.target("opencl"), lambda: mali.run(np.load(inputs))):
    try:
        attempt()
    except tvm_ext.Error as error:
        print(error)
cli.main(["doctor"])
""",
        *(net.onnx, net.inputs, tmp_path),
        OCL_ICD_VENDORS=str(tmp_path),
    )
    net.check([np.load(tmp_path / "y.npy")])
    net.check(tvm_ext.load(tmp_path / "mali.so").run(net.x))
    assert "exists: False" in printed
    assert printed.count("found no platform") == printed.count("apt install pocl-opencl-icd") == 3
    assert "missing  OpenCL" in printed


def test_a_forked_child_is_told_at_once_that_the_gpu_is_gone():
    code = """
        import os, signal, sys; sys.modules["torch"] = None
        import tvm_ext
        from support import graphs
        from tvm import relax
        used, fresh = (tvm_ext.compile(graphs.module(relax.op.exp, x=(1,)), "opencl") for _ in "ab")
        used.run([0.0])
        if os.fork() == 0:
            signal.alarm(30)
            for model in (used, fresh):
                try:
                    model.run([0.0])
                except tvm_ext.Error as error:
                    print("forked" in str(error), flush=True)
            os._exit(0)
        os.wait()
        print(used.run([0.0])[0])
    """
    assert serving.python(code).split() == ["True", "True", "[1.]"]
