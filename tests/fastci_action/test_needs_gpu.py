import pytest

from fastci_action.execute import needs_gpu

ABSENT = "ModuleNotFoundError: No module named 'transformer_engine'"
REFUSED = "NotImplementedError: This needs a real GPU: CUDA graphs are not simulated"
EXITED = "subprocess.CalledProcessError: Command 'torchrun' returned non-zero exit status 1."


def traceback(*errors, prefix=""):
    frames = ["Traceback (most recent call last):", '  File "a.py", line 1, in f', "    f()"]
    return "".join(f"{prefix}{line}\n" for error in errors for line in (*frames, error))


def untraceable(path):
    return (
        "torch._dynamo.exc.Unsupported: Attempted to call function marked as skipped\n"
        "  Explanation: Dynamo does not know how to trace it.\n\n"
        f'from user code:\n   File "a.py", line 1, in f\n    g()\n  File "{path}", line 2, in g\n'
        "    time.time()\n\nSet TORCHDYNAMO_VERBOSE=1 for the internal stack trace"
    )


IN_TRITON = untraceable("/env/triton/runtime/autotuner.py")


def spawned(*errors):
    return f"torch.multiprocessing.spawn.ProcessRaisedException: \n\n{traceback(*errors)}"


@pytest.mark.parametrize(
    ("message", "output"),
    [
        (ABSENT, ""),
        (REFUSED, ""),
        ("RuntimeError: 0 active drivers ([]). There should only be one.", ""),
        ("AssertionError: Transformer Engine is not installed.", ""),
        (spawned(ABSENT), ""),
        (IN_TRITON, ""),
        (spawned(IN_TRITON), ""),
        (EXITED, traceback(IN_TRITON)),
        (EXITED, traceback(REFUSED, prefix="[rank1]: ") + traceback("a.ChildFailedError: ")),
    ],
)
def test_these_need_a_real_gpu(message, output):
    assert needs_gpu.is_past_simulation(message, output)


@pytest.mark.parametrize(
    ("message", "output"),
    [
        ("assert 1 == 2", traceback(ABSENT)),
        (spawned(ABSENT, "ours.InvalidShape: bad fallback"), ""),
        (spawned(REFUSED, "StopIteration"), ""),
        (untraceable("/project/triton_fallback.py"), ""),
        (spawned(IN_TRITON, "ours.InvalidShape: bad fallback"), ""),
        (EXITED, traceback(ABSENT)),
        (EXITED, traceback(REFUSED, "KeyError: 3")),
        ("It was stopped after 5 s", traceback(REFUSED)),
        ("ModuleNotFoundError: No module named 'apexes_of_mine'", ""),
        ("ModuleNotFoundError: No module named 'vllm.model_executor.typo'", ""),
        ("AssertionError: assert 'Triton is required' == 'ok'", ""),
        ("TypeError: attention() missing 1 required positional argument: 'flash_attn'", ""),
        ("", ""),
    ],
)
def test_these_are_failures(message, output):
    assert not needs_gpu.is_past_simulation(message, output)


@pytest.mark.parametrize(
    ("reason", "expected"),
    [("TE 2.3 is required", True), ("could not import 'flash_attn'", True), ("too late", False)],
)
def test_skips(reason, expected):
    assert needs_gpu.skips_for_gpu_library(reason) == expected
