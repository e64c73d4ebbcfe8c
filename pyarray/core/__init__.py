"""`mlx.core` with every result tracked: `import pyarray.core as mx`."""

import sys as _sys
import typing as _typing

if _typing.TYPE_CHECKING:
    from mlx.core import *
else:
    import mlx.core as _mx

    from pyarray._arrays.mirror import mirror as _mirror

    _mirror(_mx, _sys.modules[__name__])
