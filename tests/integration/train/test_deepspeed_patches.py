"""The names that `patch_deepspeed` replaces still exist, and DeepSpeed still reads them."""

import inspect

from vidray_pipelines.train.deepspeed_patches import patch_deepspeed


def test_patch_disables_shared_memory_op(monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    import deepspeed
    from deepspeed.comm.torch import build_shm_op
    from deepspeed.ops.op_builder.cpu import ShareMemCommBuilder

    monkeypatch.setitem(deepspeed.ops.__compatible_ops__, ShareMemCommBuilder.NAME, True)
    monkeypatch.setattr(ShareMemCommBuilder, "load", lambda *_: "compiled")
    assert build_shm_op() == "compiled"
    patch_deepspeed()
    assert build_shm_op() is None


def test_patch_replaces_fp16_check_of_engine(monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    import deepspeed

    assert "get_accelerator().is_fp16_supported()" in inspect.getsource(deepspeed.DeepSpeedEngine)
    monkeypatch.setattr(deepspeed.get_accelerator(), "is_fp16_supported", lambda: False)
    patch_deepspeed()
    assert deepspeed.get_accelerator().is_fp16_supported()
