"""Enumerations, the logger, and how a call fails."""

import enum
import functools
import traceback

import numpy as np

from tests.support.orin import state

# Another version differs only where VERSION is tested.
VERSION_TEXT = state.settings()["version"]
VERSION = tuple(map(int, VERSION_TEXT.split(".")[:2]))
_ELEVEN = VERSION >= (11, 0)


class _Enumeration(enum.Enum):
    """Like the bindings' own, it is no integer but converts to one."""

    def __int__(self):
        return self.value


def _enumeration(name, members):
    return _Enumeration(name, members.split(), start=0, module=__name__)


DataType = _enumeration("DataType", "FLOAT HALF INT8 INT32 BOOL UINT8 INT64")
DeviceType = _enumeration("DeviceType", "GPU DLA")
ExecutionContextAllocationStrategy = _enumeration("ExecutionContextAllocationStrategy", "STATIC USER_MANAGED")
LayerInformationFormat = _enumeration("LayerInformationFormat", "ONELINE JSON")
MemoryPoolType = _enumeration("MemoryPoolType", "WORKSPACE")
ProfilingVerbosity = _enumeration("ProfilingVerbosity", "LAYER_NAMES_ONLY NONE DETAILED")
TensorIOMode = _enumeration("TensorIOMode", "NONE INPUT OUTPUT")
LayerType = _enumeration(
    "LayerType", "CONSTANT CONVOLUTION DEQUANTIZE ELEMENTWISE IDENTITY MATRIX_MULTIPLY PLUGIN_V3 POOLING QUANTIZE SHAPE"
)
BuilderFlag = _enumeration("BuilderFlag", "GPU_FALLBACK TF32" + " FP16 INT8 OBEY_PRECISION_CONSTRAINTS" * (not _ELEVEN))
NetworkDefinitionCreationFlag = _enumeration(
    "NetworkDefinitionCreationFlag", "EXPLICIT_BATCH " * (not _ELEVEN) + "STRONGLY_TYPED"
)
OnnxParserFlag = _enumeration("OnnxParserFlag", "NATIVE_INSTANCENORM" + " ADJUST_FOR_DLA" * _ELEVEN)

_NUMPY = dict(zip(DataType, (np.float32, np.float16, np.int8, np.int32, np.bool_, np.uint8, np.int64), strict=True))


def nptype(dtype):
    return _NUMPY[dtype]


def data_type(dtype):
    """The parser narrows doubles."""
    return next((ours for ours, theirs in _NUMPY.items() if theirs == dtype), DataType.FLOAT)


class Bound:
    """Like the bindings' classes, it takes no attribute that it does not define."""

    def __setattr__(self, name, value):
        if not name.startswith("_") and not hasattr(type(self), name):
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
        super().__setattr__(name, value)


class ILogger:
    Severity = _enumeration("Severity", "INTERNAL_ERROR ERROR WARNING INFO VERBOSE")


_loggers = []


def use_logger(logger):
    """A process has one, the first that it gives."""
    typed(logger, ILogger)
    if not _loggers:
        _loggers.append(logger)
    elif logger is not _loggers[0]:
        warn("The logger differs from one already provided, and is ignored.")


def typed(value, kind):
    if not isinstance(value, kind):
        raise TypeError(f"incompatible function arguments: {value!r} is no {kind}")
    return value


def callback(function, *arguments):
    """An exception in a callback is printed, and goes no further."""
    try:
        return function(*arguments)
    except Exception:
        traceback.print_exc()
        return None


def warn(message, severity=ILogger.Severity.WARNING):
    callback(_loggers[0].log, severity, message)


class Refusal(Exception):
    pass


def require(condition, message):
    if not condition:
        raise Refusal(message)


def fails_with(result):
    """A refusal inside the method is logged, and the method returns this."""

    def decorate(method):
        @functools.wraps(method)
        def call(*arguments, **named):
            try:
                return method(*arguments, **named)
            except Refusal as refusal:
                callback(_loggers[0].log, ILogger.Severity.ERROR, str(refusal))
                return result

        return call

    return decorate
