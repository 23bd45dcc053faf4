from tests.k8s import dockerfile


def test_the_cuda_image_looks_for_the_driver_where_gke_mounts_it():
    assert "/usr/local/nvidia/lib64" in dockerfile.variables("cuda")["LD_LIBRARY_PATH"].split(":")
