import numpy as np
import pytest
import torch

from hilum.inference.engine import scale_image
from hilum.networks.devices import scale_images
from hilum.training.datasets import ArrayDataset, DeviceCache, SampleKey, collect_outputs, iterate_arrays, load_batches

CPU = torch.device("cpu")
DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no cuda device")),
]


def read_array(index):
    return np.full((2, 3), index, np.uint8)


@pytest.mark.parametrize("device", DEVICES)
def test_batches_keep_their_order_and_dtype(device):
    device, indices = torch.device(device), np.random.default_rng(0).integers(0, 50, 203)
    batches = list(iterate_arrays(ArrayDataset(read_array, 50, device), indices, 8, device))
    assert [len(batch) for batch in batches] == [8] * 25 + [3]
    assert batches[0].dtype == torch.uint8
    assert torch.cat(batches)[:, 0, 0].tolist() == indices.tolist()


def test_prefetching_is_bounded_and_stops_with_its_context():
    read_indices = []
    dataset = ArrayDataset(lambda index: read_indices.append(index) or read_array(index), 1000, CPU)
    with load_batches(dataset, ([SampleKey(index)] for index in range(1000)), torch.device("meta")) as batches:
        (tensor,) = next(batches)
    assert (tensor.device.type, tensor.shape) == ("meta", (1, 2, 3))
    assert 1 <= len(read_indices) <= 9


def test_the_device_cache_reads_each_sample_once():
    read_indices = []
    dataset = ArrayDataset(lambda index: read_indices.append(index) or read_array(index), 10, CPU)
    dataset.device_cache = DeviceCache(torch.from_numpy(read_array(0)), 10, CPU)
    indices = np.array([3, 1, 4, 1, 5, 3, 9, 4, 5])
    assert torch.cat(list(iterate_arrays(dataset, indices, 3, CPU)))[:, 0, 0].tolist() == indices.tolist()
    assert sorted(read_indices) == [1, 3, 4, 5, 9]


def test_an_error_in_a_loader_thread_reaches_the_caller():
    dataset = ArrayDataset(lambda index: read_array(1 // index), 3, CPU)
    with pytest.raises(ZeroDivisionError):
        list(iterate_arrays(dataset, np.array([1, 0]), 2, CPU))


def test_collect_outputs_concatenates_uneven_batches():
    outputs = collect_outputs(lambda batch: {"double": 2 * batch}, torch.arange(7).split(3), 7)
    assert outputs["double"].tolist() == [0, 2, 4, 6, 8, 10, 12]


def test_numpy_and_pytorch_scale_uint8_images_identically():
    levels = np.arange(256, dtype=np.uint8)
    assert np.array_equal(scale_images(torch.from_numpy(levels)).numpy(), scale_image(levels))
    assert scale_image(levels).max() == 1
