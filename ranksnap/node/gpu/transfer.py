"""What the ranks' way back to the GPU must know of a copy of their memory that is under way."""


class Transfer:
    """By itself it is none. The methods are called in this order, each of them perhaps more than once."""

    def make_way(self) -> None:
        """Before the driver restores the ranks' contexts, which need room on the GPU."""

    def provide(self) -> None:
        """Before the ranks are given their memory: the keeper must have its descriptors."""

    def let_go(self) -> None:
        """Before ranks renew memory, or map host memory: the copy must have ended, and no holder keep any."""

    def finish(self) -> None:
        """Before the gate opens or the NIC can write: nothing of the copy may go on."""
