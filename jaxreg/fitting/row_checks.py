"""The search for an invalid row, which runs only after a result has shown that one may exist."""

import numpy as np

from jaxreg.errors import InputError
from jaxreg.model.data import RegressionData
from jaxreg.model.names import Names

_SCAN_SIZE = 2**18


def check_rows(data: RegressionData, names: Names) -> None:
    """Raise for the first active row that contains an invalid value, if there is one."""
    arrays = {
        "weights": data.weights,
        "precision": data.precision,
        "X": data.X,
        "y": data.Y,
        "Z": data.noise_features,
    }
    column_names = {"X": names.features, "y": names.targets}
    step = max(_SCAN_SIZE // (data.X.shape[1] + data.Y.shape[1]), 1)
    for start in range(0, len(data.Y), step):
        block = {
            name: np.asarray(a[start : start + step], float)
            for name, a in arrays.items()
            if a is not None
        }
        block = {name: a if a.ndim == 2 else a[:, None] for name, a in block.items()}
        weight_names = [name for name in ("weights", "precision") if name in block]
        is_active = np.all([block[name] != 0 for name in weight_names], axis=0)
        invalid = []
        for name, values in block.items():
            is_invalid = ~np.isfinite(values) | ((values < 0) & (name in weight_names))
            for row, column in np.argwhere(is_active & is_invalid)[:1].tolist():
                invalid.append((row, name, column))
        if invalid:
            row, name, column = min(invalid, key=lambda entry: entry[0])
            labels = column_names.get(name)
            rule = (
                f"{name} must be finite and at least 0"
                if name in weight_names
                else "values must be finite, unless their row has weight 0"
            )
            raise InputError(
                f"{name} contains {block[name][row, column]}",
                parameter=name,
                column=labels[column] if labels else column if block[name].shape[1] > 1 else None,
                row_index=start + row,
                remedies=[rule],
            )
