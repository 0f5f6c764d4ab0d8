"""DistributedDataParallel over gloo, on this machine."""

from tests.pytorch.processes import start_python, wait_for_output

WORKER = """
    import copy, torch, torch.distributed as dist
    from tests.pytorch.layer_fixtures import INPUT_SIZE, assert_trees_close, make_layer_pair

    dist.init_process_group("gloo", init_method={rendezvous!r}, rank={rank}, world_size=2)
    for kind in "lstm", "accelerated gru", "leaky":
        torch.manual_seed(0)
        (layer, reference), x = make_layer_pair(kind), torch.randn(6, 4, INPUT_SIZE)
        parallel = torch.nn.parallel.DistributedDataParallel(layer)
        for _ in range(3):
            parallel(x.chunk(2, 1)[{rank}])[0].square().mean().backward()
            reference(x.double())[0].square().mean().backward()
        assert_trees_close(*([p.grad for p in module.parameters()] for module in (layer, reference)))
    dist.destroy_process_group()
"""


def test_ddp_gradients_match_single_process(tmp_path):
    rendezvous = (tmp_path / "rendezvous").as_uri()
    workers = [
        start_python(WORKER.format(rendezvous=rendezvous, rank=rank), GLOO_SOCKET_IFNAME="lo")
        for rank in (0, 1)
    ]
    try:
        for worker in workers:
            wait_for_output(worker)
    finally:
        for worker in workers:
            worker.kill()
