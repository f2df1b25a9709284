"""PyTorch objects that are awkward to share, for the CPU and for a GPU."""

import torch

DTYPES = torch.bfloat16, torch.float8_e4m3fn, torch.bool, torch.complex64, torch.uint16, torch.int64


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = torch.nn.Embedding(50, 16), torch.nn.Linear(16, 50)
        self.head.weight = self.embed.weight
        self.lstm, self.norm = torch.nn.LSTM(16, 16, batch_first=True), torch.nn.BatchNorm1d(16)

    def forward(self, tokens):
        return self.head(self.norm(self.lstm(self.embed(tokens))[0][:, -1]))


def models(device):
    torch.manual_seed(0)
    net, grid = Net().to(device), torch.arange(64.0, device=device).reshape(8, 8)
    return {
        "mean": net.norm.running_mean,  # It is met before its module is.
        "net": net,
        "dtypes": [(torch.arange(7) % 3).to(dtype).to(device) for dtype in DTYPES],
        "views": [grid, grid.t(), grid[2:, ::3], grid.view(torch.int32), grid[1].expand(5, 8)],
        "sparse": grid.to_sparse(),
        "empty": torch.empty(0, 3, device=device),
        "on_host": torch.ones(3),
    }


def check_models(found, device, is_shared):
    expected, net = models(device), found["net"]
    assert net.head.weight is net.embed.weight
    assert all(type(each) is torch.nn.Parameter and each.requires_grad for each in net.parameters())
    assert not any(map(is_shared, net.buffers()))
    assert found["mean"] is net.norm.running_mean

    assert net.norm.num_batches_tracked == 0, "An earlier worker's buffer came through."
    tokens = torch.arange(12, device=device).reshape(4, 3)
    torch.testing.assert_close(net(tokens), expected["net"](tokens))
    torch.testing.assert_close(list(net.buffers()), list(expected["net"].buffers()))
    assert net.norm.num_batches_tracked == 1
    assert all(map(is_shared, net.parameters()))  # After the call, in which an LSTM may move its weights.

    for ours, theirs in zip(found["dtypes"], expected["dtypes"], strict=True):
        assert (ours.dtype, ours.device, is_shared(ours)) == (theirs.dtype, theirs.device, True)
        assert torch.equal(ours.view(torch.uint8), theirs.view(torch.uint8))
    for ours, theirs in zip(found["views"], expected["views"], strict=True):
        assert torch.equal(ours, theirs)
        assert ours.stride() == theirs.stride()
        assert ours.untyped_storage().data_ptr() == found["views"][0].data_ptr()
    assert torch.equal(found["sparse"].to_dense(), expected["views"][0])
    assert (found["empty"].shape, found["empty"].device) == ((0, 3), expected["empty"].device)
    assert found["on_host"].is_cpu
    assert found["on_host"].tolist() == [1, 1, 1]
