"""This process's place under `mlx.launch`, known without joining the group."""

import os


def rank() -> int | None:
    # The MPI backend is started by `mpirun`, which sets its own variable.
    text = os.environ.get("MLX_RANK") or os.environ.get("OMPI_COMM_WORLD_RANK", "")
    return int(text) if text.isdecimal() else None


def tag() -> dict[str, int]:
    """Return the `rank` key to add to a log event or a file's header, if there is a rank."""
    number = rank()
    return {} if number is None else {"rank": number}
