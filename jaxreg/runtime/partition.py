"""Arrays whose leading axis is sharded across devices."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
from jax.sharding import NamedSharding, PartitionSpec


@dataclasses.dataclass(frozen=True)
class Partition:
    """The mesh axes over which some leaves of a function's arguments are split."""

    mesh: Any
    axis_names: Any
    is_split: tuple[bool, ...]
    splits_outputs: bool
    """Whether the outputs are split likewise. Otherwise every device computes the same ones."""

    @classmethod
    def detect(cls, arguments: Any, is_split: Sequence[bool], splits_outputs: bool) -> Self | None:
        """Return the partition of the flagged leaves. A trace shows only explicit mesh axes."""
        for leaf, flag in zip(jax.tree.leaves(arguments), is_split, strict=True):
            if flag and isinstance(leaf, jax.Array):
                typed = jax.typeof(leaf) if isinstance(leaf, jax.core.Tracer) else leaf
                sharding = typed.sharding
                if isinstance(sharding, NamedSharding) and sharding.spec and sharding.spec[0]:
                    return cls(sharding.mesh, sharding.spec[0], tuple(is_split), splits_outputs)
        return None

    def map_shards[T](self, function: Callable[..., T], *leaves: Any) -> T:
        """Run `function(*leaves)` on each device, with its own shard of the flagged leaves."""
        spec = PartitionSpec(self.axis_names)
        in_specs = tuple(spec if flag else PartitionSpec() for flag in self.is_split)
        if self.mesh.explicit_axes:
            leaves = jax.reshard(leaves, tuple(NamedSharding(self.mesh, s) for s in in_specs))
        out_specs = spec if self.splits_outputs else PartitionSpec()
        return jax.shard_map(
            function, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
        )(*leaves)
