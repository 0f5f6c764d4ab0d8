"""Learning-rate schedules. Each returns a multiplier in [0, 1]; `progress` is the fraction completed."""


def compute_linear_warmup(progress: float, warmup_end: float) -> float:
    """Return a multiplier that rises from 0 to 1 as `progress` goes from 0 to `warmup_end`."""
    return min(1.0, progress / warmup_end)


def compute_linear_decay(progress: float, decay_start: float = 0.0) -> float:
    """Return a multiplier that is 1 until `progress` reaches `decay_start`, then falls to 0 at the end."""
    return min(1.0, (1 - progress) / (1 - decay_start))


def compute_step_decay(epoch: int, interval: int) -> float:
    """Return a multiplier that is 1 until epoch `interval` and halves every `interval` epochs."""
    return 0.5 ** (max(epoch, 0) // interval)
