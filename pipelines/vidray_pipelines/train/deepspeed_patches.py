"""Every change to DeepSpeed's internals. A test fails if DeepSpeed renames one of them."""


def patch_deepspeed() -> None:
    """Disable the shared-memory all-reduce and allow fp16. Call before `deepspeed.initialize`."""
    import deepspeed

    # Compiling the shared-memory all-reduce needs a C++ compiler and 45 s, and gloo replaces it.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    # torch supports fp16 on every CPU, but DeepSpeed rejects CPUs without fp16 instructions.
    deepspeed.get_accelerator().is_fp16_supported = lambda: True
