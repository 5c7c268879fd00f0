"""NCCL as Gloo on copies. Like NCCL, it refuses a tensor on the host, and one on another rank's device."""

import torch
import torch.distributed as dist

from fakecuda.backend import lib, seen

real_init = dist.init_process_group


def done(result):
    future = torch.futures.Future()
    future.set_result(result)
    return torch._C._distributed_c10d._create_work_from_future(future)


class Nccl(dist.ProcessGroup):
    _device_types = (torch.device("cuda"),)

    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self.gloo, self.own_name = dist.ProcessGroupGloo(store, rank, size, timeout), ""

    def getBackendName(self):
        return "nccl"

    def _set_group_name(self, name):
        self.own_name = name

    def getGroupName(self):
        return self.own_name

    group_name = property(getGroupName)

    def gathered(self, collective, x):
        """[ranks, ...] on the host."""
        seen[f"nccl {collective}"] += 1
        if x.device != torch.device("cuda", lib.get_device()):
            raise RuntimeError(f"NCCL got a tensor on {x.device}, on device {lib.get_device()}")
        parts = [torch.empty(x.shape, dtype=x.dtype) for _ in range(self.size())]
        self.gloo.allgather([parts], [x.detach().cpu().contiguous()]).wait()
        return torch.stack(parts)

    def reduced(self, collective, x, options):
        parts, op = self.gathered(collective, x), options.reduceOp if options else dist.ReduceOp.SUM
        if op == dist.ReduceOp.AVG:
            return parts.mean(0)
        return parts.amax(0) if op == dist.ReduceOp.MAX else parts.sum(0)

    def allreduce(self, inputs, options=None):
        return done([x.data.copy_(self.reduced("allreduce", x, options)) for x in inputs])

    def allgather(self, outputs, inputs, options=None):
        return done(list(map(torch.Tensor.copy_, outputs[0], self.gathered("allgather", inputs[0]))))

    def _allgather_base(self, output, x, options=None):
        return done(output.data.copy_(self.gathered("allgather", x).view(output.shape)))

    def _reduce_scatter_base(self, output, x, options=None):
        by_rank = self.reduced("reduce_scatter", x, options).view(self.size(), *output.shape)
        return done(output.data.copy_(by_rank[self.rank()]))

    def allgather_into_tensor_coalesced(self, outputs, inputs, options=None):
        return list(map(self._allgather_base, outputs, inputs))[-1]

    all_gather_single, reduce_scatter_single = _allgather_base, _reduce_scatter_base
    all_gather_single_coalesced = allgather_into_tensor_coalesced


def init_process_group(backend=None, *arguments, device_id=None, **options):
    return real_init("fakenccl" if "nccl" in str(backend) else backend, *arguments, **options)


def install():
    dist.Backend.register_backend("fakenccl", Nccl, devices=["cuda"])
    dist.init_process_group = init_process_group
