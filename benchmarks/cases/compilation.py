"""Cold compilation of `jit(vmap(fit))`, against hand-written normal equations."""

from benchmarks.specs import CompilationCase, format_shape

_SHAPES = [(500_000, 12, 1), (100_000, 32, 4), (20_000, 100, 8), (5_000, 200, 16), (2_000, 500, 32)]

CASES = [
    CompilationCase(f"compile jit(vmap(fit)) {format_shape(shape)}, float32", shape)
    for shape in _SHAPES
]
