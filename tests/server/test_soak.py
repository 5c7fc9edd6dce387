from soak import soak


def test_a_small_soak(tmp_path):
    soak(tmp_path, requests=120, clients=8, prompts=4)
