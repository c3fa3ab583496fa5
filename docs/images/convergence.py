"""Draw convergence.png beside this file."""

from pathlib import Path

import jaxreg

ax = jaxreg.compare(*jaxreg.make_problem(10_000, 8, condition=10).data).plot()
ax.set_title("10,000 rows, 8 features, condition number 10", loc="left", fontsize="medium")
ax.figure.savefig(Path(__file__).with_suffix(".png"), dpi=130)
