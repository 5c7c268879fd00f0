"""Finding a flash kernel: packages laid out and called as the real ones are, around a twin that runs on a CPU."""

import importlib
import sys

import pytest
import torch
from test_segments import varlen_twin
from torch.nn.attention import varlen

from flatgrpo.errors import UserError
from flatgrpo.trainer import flash

import tiny

SIZES = "cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k"
OPTIONS = "softmax_scale=None, causal=False, window_size=None, softcap=0.0"
CALL = f"varlen_twin(q, k, v, {SIZES}, softmax_scale=softmax_scale, causal=causal, softcap=softcap, window_size=window)"


def source(arguments, window="window_size", result=CALL):
    header = f"def flash_attn_varlen_func(q, k, v, {arguments}, {OPTIONS}):"
    return f"from test_segments import varlen_twin\n{header}\n    window = {window}\n    return {result}\n"


TWO = {"flash_attn/__init__.py": source(f"{SIZES}, dropout_p=0.0")}
THREE = {"flash_attn_interface.py": source(f"{SIZES}, seqused_q=None, seqused_k=None")}
FOUR = {
    "flash_attn/cute/__init__.py": source(
        "qv=None, " + SIZES.replace(",", "=None,") + "=None",
        "[-1 if side is None else abs(side) for side in window_size]",
        f"{CALL}, None",
    )
}


@pytest.fixture
def install(tmp_path, monkeypatch):
    def forget():
        flash.choose.cache_clear()
        flash._log_once.cache_clear()
        for name in [name for name in sys.modules if name.startswith("flash_attn")]:
            del sys.modules[name]

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.syspath_prepend(tmp_path)

    if any(importlib.util.find_spec(name) for name in ("flash_attn", "flash_attn_interface")):
        pytest.skip("a real flash-attn is installed")
    forget()
    yield write
    forget()


def choose(**case):
    return flash.choose(tiny.CPU, torch.bfloat16, flash.Case(4, 2, 64, **case))


@pytest.mark.parametrize("slides", [False, True])
@pytest.mark.parametrize("files", [TWO, THREE, FOUR, TWO | FOUR], ids=["2", "3", "4", "2 and 4"])
def test_each_version_of_flash_attn_is_found_and_agrees(install, capsys, files, slides):
    install(files)
    assert choose(slides=slides) is not None
    assert not capsys.readouterr().out


def test_with_none_installed_a_capped_layer_gets_sdpa_in_silence(install, capsys):
    assert choose() is None
    assert not capsys.readouterr().out


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("raise ImportError('undefined symbol')", "undefined symbol"),
        ("import its_missing_extension", "its_missing_extension"),
        ("", "flash_attn_varlen_func"),
        (source(SIZES, result=CALL + ".detach()"), "does not require grad"),
        (source(SIZES, result="q"), "RuntimeError"),
        (source(SIZES, window="(-1, -1)"), "other results"),
    ],
)
def test_a_broken_kernel_gives_sdpa_and_one_line(install, capsys, text, cause):
    install({"flash_attn/__init__.py": text})
    assert choose() is None and flash.choose(tiny.CPU, torch.float32, flash.Case()) is None
    (line,) = capsys.readouterr().out.splitlines()
    assert cause in line and line.endswith("runs on SDPA.")


def test_a_broken_version_gives_way_to_the_next(install, capsys):
    install(FOUR | {"flash_attn_interface.py": "raise OSError('no libcudart')"})
    with torch.no_grad():  # as when the reference is scored
        assert choose() is not None
    assert "no libcudart), so attention runs on flash-attn 4's kernel" in capsys.readouterr().out


def test_a_kernel_that_is_wrong_only_in_its_backward_is_refused():
    def kernel(q, k, v, *sizes, **options):
        return varlen_twin(q, 0.8 * k + 0.2 * k.detach(), v, *sizes, **options)

    with pytest.raises(UserError, match="other results"):
        flash.check(kernel, tiny.CPU, torch.float32)


@pytest.mark.parametrize("slides", [False, True])
def test_torchs_own_function_takes_our_arguments(install, monkeypatch, capsys, slides):
    """Only the CUDA operator below it is replaced."""

    def operator(q, k, v, q_ends, k_ends, longest_q, longest_k, is_causal, scale, window, *_):
        options = dict(softmax_scale=scale, causal=window[1] == 0, softcap=0, window_size=window)
        return varlen_twin(q, k, v, q_ends, k_ends, longest_q, longest_k, **options), None, None

    monkeypatch.setattr(torch.ops.torch_attn, "_varlen_attn", operator)
    assert choose(slides=slides, capped=False).args[0].func is varlen.varlen_attn
    assert choose(slides=slides, capped=True) is None
    assert not capsys.readouterr().out
