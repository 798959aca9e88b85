"""All that a library may leave undefined."""

from tvm_ext.hardware.systems import System

MEMORY = ("memcpy", "memmove", "memset")

_IN_JAVASCRIPT = (
    *("exp", "expm1", "log", "log1p", "log2", "log10", "sqrt", "hypot", "floor", "ceil", "trunc"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
)
#: libm's functions of doubles, and their like in JavaScript if there is one.
_DOUBLES = {name: f"Math.{name}" for name in _IN_JAVASCRIPT} | {
    "pow": "(x, y) => (x === 1 || (x === -1 && Math.abs(y) === Infinity) ? 1 : x ** y)",
    "exp2": "(x) => 2 ** x",
    "exp10": "(x) => 10 ** x",
    "ldexp": "(x, n) => x * 2 ** n",
    "fmod": "(x, y) => x % y",
    "fmin": "(x, y) => (x < y || y !== y ? x : y)",
    "fmax": "(x, y) => (x > y || y !== y ? x : y)",
    "round": "(x) => (x < 0 ? -Math.round(-x) : Math.round(x))",
    **dict.fromkeys(("erf", "fma", "nearbyint", "nextafter", "rint", "sincos"), ""),
}
LIBM = {name + suffix: like for name, like in _DOUBLES.items() for suffix in ("", "f")}


def is_allowed(symbol: str, system: System) -> bool:
    if symbol in LIBM:
        return system is not System.WASM or bool(LIBM[symbol])
    # The compiler's helpers have names that C reserves, but for two of Apple's.
    return symbol in MEMORY or symbol.startswith("_") or symbol in ("bzero", "memset_pattern16")
