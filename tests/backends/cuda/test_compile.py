import pytest

from edgekit.backends.cuda.gpu import COMPILE_OPTIONS, KERNELS, kernel_source

nvrtc = pytest.importorskip("cuda.bindings.nvrtc")


@pytest.mark.parametrize("architecture", ["sm_87", "sm_90"])
def test_every_kernel_compiles_with_no_headers(architecture):
    _, program = nvrtc.nvrtcCreateProgram(kernel_source().encode(), b"edgekit.cu", 0, [], [])
    options = [option.encode() for option in (*COMPILE_OPTIONS, f"--gpu-architecture={architecture}")]
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
    log = bytes(nvrtc.nvrtcGetProgramLogSize(program)[1])
    nvrtc.nvrtcGetProgramLog(program, log)
    assert (status, log.strip(b"\0")) == (nvrtc.nvrtcResult.NVRTC_SUCCESS, b"")
    cubin = bytes(nvrtc.nvrtcGetCUBINSize(program)[1])
    nvrtc.nvrtcGetCUBIN(program, cubin)
    assert all(kernel.encode() in cubin for kernel in KERNELS)
