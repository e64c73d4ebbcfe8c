"""`pyarray estimate`, against what mlx-lm then really does."""

import contextlib
import io
import json
import math
import re
import shlex
import shutil

import mlx.core as mx
import pytest
from mlx.utils import tree_flatten
from support.backend import ON_GPU
from support.memory import MIB, active
from support.processes import ROOT, command, pyarray
from support.weights import offloading

from pyarray._base.text import parse_bytes
from pyarray._peaks import moment
from pyarray._sizing import macs, most_that_fits

pytestmark = pytest.mark.once

SAMPLE = ROOT / "tests" / "samples" / "model.config.json"
LLAMA = json.loads(SAMPLE.read_text())
MAMBA = {
    "model_type": "mamba",
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 6,
    "state_size": 8,
    "conv_kernel": 4,
    "time_step_rank": 4,
    "use_bias": False,
    "use_conv_bias": True,
}
MAMBA_2 = MAMBA | {
    "model_type": "mamba2",
    "num_hidden_layers": 2,
    "num_heads": 4,
    "head_dim": 32,
    "n_groups": 1,
    "layer_norm_epsilon": 1e-5,
    "tie_word_embeddings": True,
    "time_step_limit": [0.01, 10],
}
WINDOWED = LLAMA | {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 128}
ROUTES_IN_NUMPY = {
    "model_type": "dbrx",
    "d_model": 4096,
    "n_layers": 8,
    "n_heads": 32,
    "vocab_size": 32000,
    "ffn_config": {"ffn_hidden_size": 8192, "moe_num_experts": 8, "moe_top_k": 2},
    "attn_config": {"kv_n_heads": 8, "clip_qkv": 8, "rope_theta": 10000},
}


def sized(model, *options):
    result = command("estimate", model, "--json", *options)
    assert result.returncode in (0, 1), result.stderr
    report = json.loads(result.stdout)
    assert result.returncode == (not report["fits"])
    parts = [report[f"{part}_bytes"] for part in ("weights", "cache", "temporary")]
    assert sum(parts) == report["peak_bytes"] and min(parts) >= 0
    return report


def refusal(*arguments):
    result = command("estimate", *arguments)
    assert (result.returncode, result.stdout) == (2, "")
    (line,) = [line for line in result.stderr.splitlines() if line.endswith(".")]
    return line


def config_file(folder, config):
    (path := folder / "config.json").write_text(json.dumps(config))
    return path


def saved(folder, config, **quantization):
    """As `mlx_lm.convert` would leave it."""
    from mlx_lm import utils

    config_file(folder, config)
    model_class, arguments = utils._get_classes(config)
    model = model_class(arguments.from_dict(config))
    if quantization:
        model, config = utils.quantize_model(model, config, **quantization)
    mx.save_safetensors(folder / "model.safetensors", dict(tree_flatten(model.parameters())))
    config_file(folder, config)
    return folder


def weights_in(folder):
    return sum(array.nbytes for array in mx.load(folder / "model.safetensors").values())


def peak_of_generate(folder, tokens, **options):
    from mlx_lm.generate import generate_step
    from mlx_lm.utils import load_model

    before = active()
    mx.clear_cache()
    mx.reset_peak_memory()
    model, _ = load_model(folder)
    list(generate_step(mx.arange(tokens) % 200, model, max_tokens=1, **options))
    return mx.get_peak_memory() - before


def is_close(estimated, measured):
    """An estimate takes work to be slower than handing it out, and a GPU outruns a tiny model."""
    return 0.95 <= estimated / measured <= (math.inf if ON_GPU else 1.15)


@pytest.mark.parametrize(
    ("config", "tokens"),
    [(LLAMA, 300), (LLAMA, 4200), (WINDOWED, 4200), (MAMBA_2, 700)],
    ids=["short", "in steps", "windowed", "Mamba-2"],
)
def test_the_peak_is_that_of_a_real_generate(tmp_path, config, tokens):
    report = sized(saved(tmp_path, config), "--prompt-tokens", tokens)
    assert is_close(report["peak_bytes"], peak_of_generate(tmp_path, tokens))
    assert report["weights_bytes"] == weights_in(tmp_path)
    assert report["unknown"] == [] and not report["extrapolated"]


@pytest.mark.parametrize(("step", "tokens"), [(64, 2300), (500, 2300), (4096, 4200)])
def test_the_peak_follows_the_prefill_step(tmp_path, step, tokens):
    report = sized(saved(tmp_path, LLAMA), "--prompt-tokens", tokens, "--prefill-step-size", step)
    assert is_close(
        report["peak_bytes"], peak_of_generate(tmp_path, tokens, prefill_step_size=step)
    )


def test_a_graph_that_grows_with_its_tokens_is_extrapolated(tmp_path):
    report = sized(saved(tmp_path, MAMBA), "--prompt-tokens", 1500)
    assert report["extrapolated"] and any("extrapolated" in note for note in report["notes"])
    assert is_close(report["peak_bytes"], peak_of_generate(tmp_path, 1500))


def wider_head(path, layer):
    return {"group_size": 32, "bits": 8} if "lm_head" in path else "down_proj" not in path


@pytest.mark.parametrize(
    "how",
    [
        {"group_size": 64, "bits": 4},
        {"group_size": 32, "bits": 4, "mode": "mxfp4"},
        {"group_size": 64, "bits": 4, "quant_predicate": wider_head},
    ],
    ids=["affine", "mxfp4", "mixed"],
)
def test_quantized_weights_have_their_real_size(tmp_path, how):
    folder = saved(tmp_path, LLAMA, **how)
    assert sized(folder, "--prompt-tokens", 1)["weights_bytes"] == weights_in(folder)


@pytest.mark.parametrize("mode", ["affine", "mxfp4"])
def test_a_config_alone_says_how_it_is_quantized(tmp_path, mode):
    def layer_by_layer(path, layer):
        return {"group_size": 32, "bits": 8} if "lm_head" in path else True

    saved(tmp_path, LLAMA, group_size=32, bits=4, mode=mode, quant_predicate=layer_by_layer)
    alone = shutil.copy(tmp_path / "config.json", tmp_path / "other.json")
    assert sized(alone, "--prompt-tokens", 1)["weights_bytes"] == weights_in(tmp_path)


def test_bits_gives_what_converting_would(language_model, tmp_path):
    from mlx_lm import convert

    with contextlib.redirect_stdout(io.StringIO()):
        convert(str(language_model / "model"), tmp_path / "3", quantize=True, q_bits=3)
    what_if = sized(language_model / "model", "--bits", 3, "--prompt-tokens", 100)
    assert what_if["weights_bytes"] == weights_in(tmp_path / "3")
    converted = sized(tmp_path / "3", "--prompt-tokens", 100)
    assert what_if["peak_bytes"] == pytest.approx(converted["peak_bytes"], rel=0.02)
    assert sized(tmp_path / "3", "--bits", 8)["weights_bytes"] > 2 * what_if["weights_bytes"]


def test_the_cache_follows_the_batch_and_its_bits():
    def cache(*options):
        return sized(SAMPLE, "--prompt-tokens", 8192, *options)["cache_bytes"]

    values = 8192 * 2 * 2 * 128  # Tokens, layers, a key and a value, their width.
    assert cache() == pytest.approx(4 * values, rel=0.04)
    assert cache("--batch-size", 3) == 3 * cache()
    assert cache("--kv-bits", 4) == pytest.approx((4 + 2 * 32 / 64) / 8 * values, rel=0.04)


def test_the_longest_prompt_fits_and_a_longer_one_does_not():
    def at(tokens):
        return sized(SAMPLE, "--memory", "100 MiB", "--prompt-tokens", tokens)

    longest = at(100)["longest_tokens"]
    assert at(longest)["fits"] and not at(longest + 257)["fits"]
    assert sized(SAMPLE, "--memory", "1 MiB")["longest_tokens"] == 0
    assert sized(SAMPLE, "--memory", "1 TiB")["longest_tokens"] == 8192


def test_with_no_options_it_gives_a_table_and_names_the_memory_and_the_device():
    result = command("estimate", SAMPLE)
    rows = re.findall(r"^ +([\d,]+) .* fits$", result.stdout, re.MULTILINE)
    assert result.returncode == 0 and rows == ["512", "2,048", "8,192"]
    assert re.search(r"Memory +\S+ GiB +.*this machine", result.stdout)
    assert f"this machine's device: {mx.default_device().type.name}" in result.stdout.lower()


def test_the_json_has_its_format_and_keys():
    report = sized(SAMPLE, "--prompt-tokens", 10, "--memory", "1 GiB")
    assert (report["format"], report["version"]) == ("pyarray.estimate", 1)
    assert (report["memory_bytes"], report["fit_bytes"], report["fits"]) == (1 << 30, None, True)
    assert report["rules"] in ("cpu", "metal")


def test_a_buffer_that_the_device_would_refuse_does_not_fit(monkeypatch):
    monkeypatch.setattr(moment, "buffer_limit", lambda: MIB)
    report = sized(SAMPLE, "--prompt-tokens", 2048)
    assert not report["fits"] and report["too_large"]["bytes"] > MIB
    assert 0 < report["longest_tokens"] < 2048


def test_a_large_model_takes_no_memory(tmp_path):
    large = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64}
    before = active()
    mx.reset_peak_memory()
    report = sized(config_file(tmp_path, LLAMA | large), "--bits", 4, "--prompt-tokens", 4000)
    assert report["weights_bytes"] > 1 << 30 and mx.get_peak_memory() - before < MIB


def test_a_model_that_evaluates_is_refused_before_its_weights_are_real(tmp_path):
    before = active()
    mx.reset_peak_memory()
    assert "evaluates arrays while it builds" in refusal(config_file(tmp_path, ROUTES_IN_NUMPY))
    assert mx.get_peak_memory() - before < MIB


def test_lora_is_sized_as_it_runs_and_the_advised_budget_is_met(language_model, tmp_path):
    text = json.dumps({"text": " ".join(["w1"] * 95)})
    for name in ("train", "valid"):
        (tmp_path / f"{name}.jsonl").write_text("\n".join([text] * 4))
    model, options = language_model / "model", ["--lora", "--prompt-tokens", 96]

    def train(*flags):
        arguments = ["--model", model, "--train", "--data", ".", "--iters", 2, "--num-layers", 2]
        result = pyarray("run", "--json", *flags, "-m", "mlx_lm", "lora", *arguments, cwd=tmp_path)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stderr.splitlines()[-1])["peak"]["bytes"]

    report = sized(model, *options)
    assert is_close(report["peak_bytes"], train())
    memory = (report["peak_bytes"] + report["fit_bytes"]) // 2
    result = command("estimate", model, *options, "--memory", memory)
    advised = shlex.split(re.search(r"pyarray run (.*) mlx_lm", result.stdout)[1])
    assert result.returncode == 1 and train(*advised) <= report["fit_bytes"] * 1.01


def test_num_layers_is_how_many_are_trained():
    one, two, every = (
        sized(SAMPLE, "--lora", "--prompt-tokens", 64, "--num-layers", n) for n in (1, 2, -1)
    )
    assert one["peak_bytes"] < 0.9 * two["peak_bytes"] and every == two


WIDE = LLAMA | {"hidden_size": 1024, "intermediate_size": 8192, "torch_dtype": "bfloat16"}


@pytest.mark.parametrize("options", [[], ["--lora", "--batch-size", 1]], ids=["prompts", "lora"])
def test_when_nothing_fits_it_names_the_most_bits_that_do(tmp_path, options):
    asked = [config_file(tmp_path, WIDE), "--prompt-tokens", 8, *options]
    asked += ["--memory", sized(*asked, "--bits", 5)["peak_bytes"]]
    text = command("estimate", *asked).stdout
    assert "Nothing fits: the weights" in text and "would fit with --bits 5," in text
    assert sized(*asked)["bits_that_fit"] == 5 and "fits: 0" not in text
    assert sized(*asked, "--bits", 5)["fits"] and not sized(*asked, "--bits", 6)["fits"]
    assert "--bits" not in command("estimate", *asked, "--bits", 5).stdout


def test_no_bits_are_advised_if_none_would_fit():
    asked = [SAMPLE, "--memory", "1 KiB"]
    text = command("estimate", *asked).stdout
    assert "the weights alone are larger" in text and "Quantizing is not enough" in text
    assert sized(*asked)["bits_that_fit"] is None


def test_weights_that_fit_and_leave_no_room_are_not_called_too_large():
    weights = sized(SAMPLE, "--prompt-tokens", 1)["weights_bytes"]
    text = command("estimate", SAMPLE, "--memory", weights + 2048).stdout
    assert "the weights leave 2.0 KiB" in text


@pytest.mark.parametrize(
    ("size_gb", "logged_mib"),
    [(16, 10922), (24, 16384), (32, 21845), (36, 27648), (64, 49152), (256, 212992), (512, 475136)],
)
def test_a_macs_share_is_what_its_owners_logs_say(size_gb, logged_mib):
    share = macs.gpu_share(size_gb)
    assert share // MIB == logged_mib
    assert macs.smallest_for(share, None) == size_gb != macs.smallest_for(share + 1, None)


def test_the_smallest_mac_goes_by_its_gpus_share_and_changes_no_verdict(tmp_path):
    large = {"hidden_size": 8192, "intermediate_size": 65536, "num_hidden_layers": 6}
    asked = [config_file(tmp_path, WIDE | large), "--memory", "24GB", "--prompt-tokens", 8]
    report, text = sized(*asked), command("estimate", *asked).stdout
    assert report["fits"] and report["peak_bytes"] > 16 << 30 and report["smallest_mac_gb"] == 32
    assert "The smallest Mac for 8 tokens has 32 GB" in text
    assert ("A smaller one may do" in text) != (ON_GPU and mx.metal.is_available())


def test_the_largest_batch_fits_and_one_more_does_not():
    def at(batch):
        options = ["--prompt-tokens", 64, "--memory", "24 MiB", "--batch-size", batch]
        return sized(SAMPLE, "--lora", *options)

    report = at(1)
    plain, fitted = report["largest_batch"], report["largest_batch_with_fit"]
    assert at(plain)["fits"] and not at(plain + 1)["fits"] and fitted > plain
    assert at(fitted)["fit_bytes"] <= 24 * MIB < at(fitted + 1)["fit_bytes"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_reads_the_same_as_an_editor_saves_it(tmp_path, encoding):
    (path := tmp_path / "Config.JSON").write_text(SAMPLE.read_text(), encoding, newline="\r\n")
    assert sized(path, "--prompt-tokens", 9) == sized(SAMPLE, "--prompt-tokens", 9)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{", "Cannot read"),
        ("[]", "no model_type"),
        ('{"model_type": "unheard_of"}', "unheard_of not supported"),
        ('{"model_type": "llama"}', "hidden_size"),
        (json.dumps(LLAMA | {"num_hidden_layers": 10**6}), "past the limit of 1,024"),
    ],
    ids=["cut off", "a list", "unsupported", "incomplete", "too deep"],
)
def test_a_bad_config_gets_one_line(tmp_path, text, cause):
    (tmp_path / "config.json").write_text(text)
    assert cause in refusal(tmp_path)


def test_a_model_that_is_not_mlx_lms_is_pointed_to_run(tmp_path):
    assert "`pyarray run`" in refusal(tmp_path)
    assert "`pyarray run`" in refusal(config_file(tmp_path, {"model_type": "whisper"}))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--prompt-tokens", 0], "--prompt-tokens must be"),
        (["--prompt-tokens", 10**9], "--prompt-tokens must be"),
        (["--batch-size", -1], "--batch-size must be"),
        (["--prompt-tokens", 10**6, "--batch-size", 1000], "tokens in all"),
        (["--memory", 16], "Give a unit"),
        (["--lora", "--kv-bits", 4], "no cache"),
        (["--prefill-step-size", 0], "--prefill-step-size must be"),
        (["--lora", "--prefill-step-size", 8], "Leave out"),
        (["--num-layers", 1], "Add --lora"),
        (["--lora", "--num-layers", 0], "-1 for all"),
        (["--lora", "--num-layers", 3], "has only 2"),
    ],
)
def test_a_bad_option_gets_one_line(options, cause):
    assert cause in refusal(SAMPLE, *options)


def test_a_missing_file_is_not_looked_for_on_the_hub(tmp_path):
    assert "no file or folder" in refusal(tmp_path / "none")
    assert "no file or folder" in refusal("none.json")
    assert "no such file" in refusal(tmp_path)


def test_a_models_own_code_never_runs(tmp_path):
    (tmp_path / "model.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config_file(tmp_path, LLAMA | {"model_file": "model.py"})
    assert "never runs" in refusal(tmp_path) and not (tmp_path / "ran").exists()


@pytest.mark.parametrize("cost", [lambda n: 7 * n, lambda n: n * n, lambda n: n // 100 * 900])
@pytest.mark.parametrize("memory", [1, 5000, 10**9])
def test_the_search_finds_the_most_that_fits_in_few_tries(cost, memory):
    tried = []
    found = most_that_fits.largest(lambda n: tried.append(n) or cost(n), 4096, memory, 4)
    assert found == max(n for n in range(4097) if cost(n) <= memory)
    assert len(tried) <= 3 * math.log2(4096)


EXPERTS = {
    "model_type": "qwen3_moe",
    **{"hidden_size": 64, "intermediate_size": 64, "moe_intermediate_size": 128, "head_dim": 16},
    **{"num_hidden_layers": 6, "num_attention_heads": 4, "num_key_value_heads": 1},
    **{"num_experts": 32, "num_experts_per_tok": 2, "decoder_sparse_step": 1},
    **{"mlp_only_layers": [], "norm_topk_prob": True, "tie_word_embeddings": False},
    **{"vocab_size": 256, "rms_norm_eps": 1e-5, "rope_theta": 1e4, "max_position_embeddings": 512},
}


def test_a_mixture_of_experts_that_does_not_fit_gets_a_budget_that_offloading_meets(tmp_path):
    question = saved(tmp_path, EXPERTS), "--prompt-tokens", 40, "--memory"
    report = sized(*question, "8 MiB")
    assert report["offload_bytes"] <= 8 * MIB < report["weights_bytes"] / 2
    advice = re.search(
        r'--offload --budget "(.*?)"', command("estimate", *question, "8 MiB").stdout
    )
    assert parse_bytes(advice[1]) == pytest.approx(report["offload_bytes"], abs=1)

    def read_for(tokens):
        from mlx_lm.generate import generate_step
        from mlx_lm.utils import load_model

        with offloading(report["offload_bytes"]) as done:
            list(generate_step(mx.arange(40), load_model(tmp_path)[0], max_tokens=tokens))
        return done.read

    assert (read_for(12) - read_for(4)) / 8 == pytest.approx(report["offload_token_bytes"], rel=0.1)
    assert "is not enough" in command("estimate", *question, "1 MiB").stdout
    assert sized(*question, "1 GiB")["offload_bytes"] is None


def test_a_dense_model_that_does_not_fit_is_not_told_to_offload(tmp_path):
    question = saved(tmp_path, LLAMA), "--memory", weights_in(tmp_path) // 2
    assert sized(*question)["offload_bytes"] is None
    assert "--offload" not in command("estimate", *question).stdout
