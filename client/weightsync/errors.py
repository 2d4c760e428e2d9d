"""The errors that WeightSync raises."""


class Error(Exception):
    """The base of every WeightSync error."""


class SpecError(Error):
    """The spec, or an argument that must agree with it, is invalid."""


class LayoutError(Error):
    """Tensors cannot be described as shards, or the two sides' shards do not match."""


class CheckError(Error):
    """An engine's memory does not hold the version that it should."""


class BudgetError(Error):
    """The host-memory ledger refused a grant."""


class Timeout(Error):
    """A wait passed its deadline. The message names who was awaited."""


class Unavailable(Error):
    """An agent or another rank is absent, has failed, or broke the protocol."""
