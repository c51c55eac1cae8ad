import sys

from support.launching import run_together, write_script
from support.namespaces import Network


def test_ranks_on_two_networks_meet_by_the_route_to_the_store(tmp_path):
    script = write_script(
        tmp_path,
        """
        import sys, torch, torch.distributed as dist, ccl.torch
        rank = int(sys.argv[1])
        dist.init_process_group("ccl", f"tcp://{sys.argv[2]}:29500", rank=rank, world_size=2)
        dist.all_reduce(x := torch.arange(3) * (rank + 1))
        print(x.tolist(), ccl.torch.communicator().transport_to(1 - rank))
        dist.destroy_process_group()
        """,
    )
    with Network(2) as network:
        hosts = network.hosts
        results = run_together(
            *(hosts[rank].command(sys.executable, script, rank, hosts[0].ip) for rank in range(2))
        )
    assert [result.out for result in results] == ["[0, 3, 6] tcp\n"] * 2, results
