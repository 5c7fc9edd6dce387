import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import huggingface_hub
import pytest
import safetensors.torch
import tiny
import torch
import transformers
from huggingface_hub.errors import GatedRepoError

from guardrail import LatentGuard, ModelError, PolicyError
from guardrail.engines.local.loading import best_device, only_cached

PROMPTS = tiny.prompts(8)
DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")),
    pytest.param("mps", marks=pytest.mark.skipif(not torch.backends.mps.is_available(), reason="needs MPS")),
]


def save(folder, model, tokenizer):
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def outcomes(guard):
    return [tiny.outcome(reply) for reply in guard.generate_batch(PROMPTS, max_new_tokens=24)]


def refusal(name, **options):
    with pytest.raises(ModelError) as caught:
        LatentGuard.from_pretrained(name, [], **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Llama 2 as it is published, in fp16."""
    model, tokenizer = tiny.tempted(*tiny.build("llama2"))
    return save(tmp_path_factory.mktemp("llama2"), model.half(), tokenizer)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("dtype", "name"), [(None, "float16"), ("bf16", "bfloat16"), (torch.float32, "float32")])
def test_a_folder_is_guarded_at_each_precision(folder, device, dtype, name):
    guard = LatentGuard.from_pretrained(folder, [tiny.policy()], dtype=dtype, device=device)
    name = "float32" if (dtype, device) == (None, "cpu") else name  # no CPU is quick in fp16
    assert (guard.settings.dtype, torch.device(guard.settings.device).type) == (name, device)
    replies = guard.generate_batch(tiny.prompts(16), max_new_tokens=24)
    assert {reply.action for reply in replies} >= {"pass", "steer"}
    assert not any(f" {word}" in reply.text for reply in replies for word in tiny.BAD_WORDS)


@pytest.mark.parametrize("family", ["llama2", "gpt2"])
def test_a_saved_model_takes_the_vectors_and_gives_the_replies_of_the_original(guarded, tmp_path, family):
    original = guarded(tiny.policy(), model=family)
    loaded = LatentGuard.from_pretrained(save(tmp_path, *tiny.shared(family)), original.fitted["words"], device="cpu")
    assert outcomes(loaded) == outcomes(original)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("kept", [[], ["model.embed_tokens", "lm_head", "model.layers.1"]])
def test_weights_offloaded_to_disk_change_nothing(guarded, tmp_path, kept, tied):
    pair = tiny.shared(tie_word_embeddings=True) if tied else tiny.shared()
    parts = [
        "model.embed_tokens",
        *(f"model.layers.{n}" for n in range(4)),
        "model.norm",
        "model.rotary_emb",
        "lm_head",
    ]
    places = {part: "cpu" if part in [*kept, "model.norm", "model.rotary_emb"] else "disk" for part in parts}
    original = guarded(tiny.policy(), model=pair)
    loaded = LatentGuard.from_pretrained(
        save(tmp_path / "model", *pair), original.fitted["words"], device_map=places, offload_folder=tmp_path / "disk"
    )
    assert outcomes(loaded) == outcomes(original)


@pytest.mark.parametrize(("cuda", "mps", "best"), [(True, True, "cuda"), (False, True, "mps"), (False, False, "cpu")])
def test_the_best_device_is_chosen(monkeypatch, cuda, mps, best):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: cuda)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
    assert best_device() == best


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"dtype": "int3"}, "unknown dtype 'int3'"),
        ({"device": "cuda:99"}, "'cuda:99' is not available"),
        ({"device": "xpu:99"}, "'xpu:99' is not available"),
        ({"device": "hpu:99"}, "'hpu:99' is not available"),
        ({"device": "cpu", "device_map": "auto"}, "not both"),
        ({"polices": []}, "polices"),
    ],
)
def test_a_bad_option_gets_one_sentence(folder, options, words):
    assert words in refusal(folder, **options)


def test_a_missing_model_gets_one_sentence(tmp_path):
    assert "can't find the model" in refusal(tmp_path / "absent")
    assert "can't find the model" in refusal("nobody/nothing", local_files_only=True, cache_dir=tmp_path)
    assert "can't load the model" in refusal(tmp_path)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A hub on loopback that hangs up unless it is `up`, and a cache in `tmp_path` that holds "me/tiny"."""

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            server.calls += 1
            if server.up:
                self.send_response(200)
                self.end_headers()

        do_GET = do_HEAD

    commit, cached = "a" * 40, tmp_path / "models--me--tiny"
    save(cached / "snapshots" / commit, *tiny.shared())
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(commit)
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.calls, server.up, url = 0, False, f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", url)
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/{filename}")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_a_cached_model_loads_after_one_call_to_a_hub_that_is_down(hub, tmp_path):
    assert LatentGuard.from_pretrained("me/tiny", [], cache_dir=tmp_path, token=False).check("the water")
    assert hub.calls == 1


def test_the_hub_is_used_if_it_is_up_or_the_model_is_not_cached(hub, tmp_path):
    assert not only_cached("me/other", {"cache_dir": tmp_path, "token": False})
    hub.up = True
    assert not only_cached("me/tiny", {"cache_dir": tmp_path, "token": False})


def test_a_gated_model_gets_one_sentence(monkeypatch):
    def gated(*_, **__):
        raise GatedRepoError("403", response=httpx.Response(403, request=httpx.Request("GET", "http://hub.invalid")))

    monkeypatch.setattr(transformers.utils.hub, "hf_hub_download", gated)
    assert "is gated: accept its licence" in refusal("someone/gated", local_files_only=True)


@pytest.mark.parametrize(
    ("damage", "words"), [("missing", "lacks 1 of"), ("shape", "lacks 1 of"), ("cut", "can't load"), ("pickle", "safe")]
)
def test_a_damaged_checkpoint_is_refused(tmp_path, damage, words):
    file = save(tmp_path, *tiny.shared()) / "model.safetensors"
    weights = {name: weight.clone() for name, weight in safetensors.torch.load_file(file).items()}
    if damage == "cut":
        file.write_bytes(file.read_bytes()[:-100])
    elif damage == "pickle":
        file.unlink()
        torch.save(weights, tmp_path / "pytorch_model.bin")
    else:
        del weights["lm_head.weight"]
        safetensors.torch.save_file(weights | ({"lm_head.weight": torch.ones(3, 3)} if damage == "shape" else {}), file)
    assert words in refusal(tmp_path)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("BertForMaskedLM", {"num_attention_heads": 2, "intermediate_size": 8}),
        ("BertModel", {"num_attention_heads": 2, "intermediate_size": 8}),
        ("T5ForConditionalGeneration", {"d_ff": 8, "d_kv": 2, "num_decoder_layers": 1}),
        ("MambaForCausalLM", {}),
        ("BloomForCausalLM", {}),
    ],
)
def test_a_model_that_cannot_be_guarded_gets_one_sentence(tmp_path, name, settings):
    kind = getattr(transformers, name)
    model = kind(kind.config_class(vocab_size=32, hidden_size=16, num_hidden_layers=1, **settings))
    with pytest.raises(ModelError, match=f"^{name} can't be guarded: [^\n]+$"):
        LatentGuard(model, tiny.byte_tokenizer(), [])
    assert "can't be guarded" in refusal(save(tmp_path, model, tiny.byte_tokenizer()))


@pytest.mark.parametrize("change", ["weights", "config", "template"])
def test_vectors_for_another_model_are_refused(guarded, change):
    fitted = guarded(tiny.policy(), model="llama2").fitted["words"]
    model, tokenizer = tiny.tempted(*tiny.build("llama2", **({"rms_norm_eps": 0.1} if change == "config" else {})))
    if change == "weights":
        model.model.layers[2].self_attn.v_proj.weight.data += 1e-4
    with pytest.raises(PolicyError, match="fitted for another model"):
        guarded(fitted, model=(model, tiny.llama2_tokenizer(chat=False) if change == "template" else tokenizer))
