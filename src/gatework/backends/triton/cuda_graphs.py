"""Replay the launches of the per-step schedule as a CUDA graph.

A graph holds `STEPS_PER_GRAPH` steps. Its kernels read every address from the graph's own copy of the table
header, so it copies no tensor and serves any weights and any length.
"""

import threading
from collections.abc import Callable

import torch
from torch import Tensor

STEPS_PER_GRAPH = 16


class GraphReplay:
    """Bound to one stream, whose ordering keeps a call's header unchanged until its kernels have run."""

    def __init__(self, launch: Callable[[Tensor], None], header_size: int, device: torch.device) -> None:
        self.lock = threading.Lock()
        with torch.inference_mode(False):  # later calls write to the header and to torch's RNG state
            self.header = header = torch.zeros(header_size, dtype=torch.int64, device=device)
            # The interpreter has no graphs, so it repeats the launches.
            self.replay = _capture_graph(lambda: launch(header)) if header.is_cuda else lambda: launch(header)

    def __call__(self, header: Tensor, step_count: int) -> int:
        """Run as many steps as fill whole graphs, and return their number."""
        with self.lock:
            self.header.copy_(header)
            start = self.header[:1]
            for step in range(0, step_count - STEPS_PER_GRAPH + 1, STEPS_PER_GRAPH):
                start.fill_(step)
                self.replay()
        return step_count - step_count % STEPS_PER_GRAPH


_capture_lock = threading.Lock()  # torch allows one capture at a time


def _capture_graph(launch: Callable[[], None]) -> Callable[[], None]:
    """Capture `launch`. `torch.cuda.graph` would synchronize the device and empty the allocator's cache."""
    graph = torch.cuda.CUDAGraph()
    current_stream = torch.cuda.current_stream()
    capture_stream = torch.cuda.Stream()
    capture_stream.wait_stream(current_stream)
    with _capture_lock, torch.cuda.stream(capture_stream):  # the default stream cannot be captured
        graph.capture_begin(capture_error_mode="thread_local")  # other threads may go on allocating
        try:
            launch()
        finally:
            graph.capture_end()
    current_stream.wait_stream(capture_stream)
    return graph.replay
