import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from typer.testing import CliRunner

import outsize
from outsize.cli import app
from outsize.planning.sizes import parse_size

VOCABULARY_SIZE = 64
WORDS = [f"w{number}" for number in range(VOCABULARY_SIZE - 1)]
PROMPT = "w5 w9 w12"
NO_SPECIAL_TOKENS = {"vocab_size": VOCABULARY_SIZE, "bos_token_id": None, "eos_token_id": None, "pad_token_id": 0}
ENCODER_SHAPE = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
ON_CPU = ("--device-map", "cpu")
ON_DISK = ("--device-map", "disk", "--max-memory", "cpu=500MB")
HOSTILE_TEXT = "[red]:smile:\x1b]0;title\x07\x9b2J\r[/nothing]"
HOSTILE_TEXT_SHOWN = r"[red]:smile:\x1b]0;title\x07\x9b2J[/nothing]"


def tiny_llama():
    shape = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 4}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**shape, **NO_SPECIAL_TOKENS, initializer_range=0.2))


def tiny_gpt2():
    shape = {"n_embd": 32, "n_layer": 2, "n_head": 2, "n_positions": 16}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**shape, **NO_SPECIAL_TOKENS, initializer_range=0.5))


def tiny_t5():
    shape = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 2, "num_heads": 2, "initializer_factor": 5.0}
    config = transformers.T5Config(**shape, **NO_SPECIAL_TOKENS, decoder_start_token_id=1)
    return transformers.T5ForConditionalGeneration(config)


def tiny_bert():
    return transformers.BertModel(transformers.BertConfig(**ENCODER_SHAPE, vocab_size=VOCABULARY_SIZE))


def tiny_whisper():
    shape = {"d_model": 24, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
    config = transformers.WhisperConfig(**shape, **NO_SPECIAL_TOKENS, decoder_start_token_id=1)
    return transformers.WhisperForConditionalGeneration(config)


def save_model(folder, build=tiny_llama, *, words=WORDS, chat_template=None):
    torch.manual_seed(0)
    build().save_pretrained(folder)
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(["<unk>", *words])}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.decoder = decoders.WordPiece(cleanup=False)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=chat_template)
    tokenizer.save_pretrained(folder)
    return folder


def plain_reply(folder, prompt=PROMPT, *, max_new_tokens=8, **options):
    config = transformers.AutoConfig.from_pretrained(folder)
    model = getattr(transformers, config.architectures[0]).from_pretrained(folder, **options)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    inputs = torch.tensor([tokenizer.encode(prompt)])
    tokens = model.generate(
        inputs, attention_mask=torch.ones_like(inputs), max_new_tokens=max_new_tokens, do_sample=False, num_beams=1
    )
    return tokenizer.decode(tokens[0, -max_new_tokens:], skip_special_tokens=True) + "\n"


def invoke(*arguments):
    return CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)


def run(folder, *options, prompt=PROMPT, max_new_tokens=8):
    return invoke("run", folder, "--prompt", prompt, "--max-new-tokens", max_new_tokens, *options)


def run_python(*arguments):
    source = Path(outsize.__file__).parents[1]
    return subprocess.run([sys.executable, *map(str, arguments)], cwd=source, capture_output=True, text=True)


def assert_refused(result, *phrases):
    assert (result.exit_code, result.stdout) == (1, "")
    assert result.stderr.count("error: ") == 1
    for phrase in phrases:
        assert phrase in result.stderr


@pytest.fixture(scope="module")
def llama_folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("llama"))


@pytest.mark.parametrize("placement", [ON_CPU, ON_DISK], ids=["resident", "streamed"])
@pytest.mark.parametrize("build", [tiny_llama, tiny_gpt2, tiny_t5])
def test_run_prints_the_plain_models_reply(tmp_path, build, placement):
    folder = save_model(tmp_path, build)
    result = run(folder, *placement)
    assert (result.exit_code, result.stdout) == (0, plain_reply(folder))
    assert result.stdout.strip()


def test_run_uses_the_chat_template(tmp_path):
    template = "w1 {{ messages[0].content }}{% if add_generation_prompt %} w2{% endif %}"
    folder = save_model(tmp_path, chat_template=template)
    assert run(folder, *ON_CPU).stdout == plain_reply(folder, f"w1 {PROMPT} w2") != plain_reply(folder)


def test_run_is_greedy_whatever_the_model_prefers(tmp_path):
    folder = save_model(tmp_path)
    transformers.GenerationConfig(do_sample=True, temperature=9.0, num_beams=3).save_pretrained(folder)
    assert run(folder, *ON_CPU).stdout == plain_reply(folder)


def test_run_computes_in_the_dtype_asked_for(llama_folder):
    assert run(llama_folder, *ON_DISK, "--dtype", "bfloat16").stdout == plain_reply(llama_folder, dtype=torch.bfloat16)


def test_run_reports_speed_reads_and_peak_memory(llama_folder):
    report = run(llama_folder, *ON_DISK).stderr
    figures = re.search(r"8 tokens, (\S+) tokens/s .*, (\S+) read per token, peak memory (\S+) on cpu", report)
    weight_bytes = (llama_folder / "model.safetensors").stat().st_size
    assert float(figures[1]) > 0
    assert 0.5 * weight_bytes < parse_size(figures[2], "read") < 2 * weight_bytes
    assert 0 < parse_size(figures[3], "peak") <= parse_size("500MB", "budget")


def test_run_reports_on_a_single_token_too(llama_folder):
    assert "1 token, " in run(llama_folder, *ON_CPU, max_new_tokens=1).stderr


def test_ctrl_c_exits_quietly_and_the_tokens_so_far_are_already_printed(llama_folder):
    expected = plain_reply(llama_folder, max_new_tokens=3)
    steps = []

    def press_ctrl_c_in_the_fourth_step(module, inputs):
        if isinstance(module, transformers.LlamaForCausalLM):
            steps.append(inputs)
            if len(steps) == 4:
                raise KeyboardInterrupt

    with torch.nn.modules.module.register_module_forward_pre_hook(press_ctrl_c_in_the_fourth_step):
        result = run(llama_folder, *ON_DISK)
    assert result.exit_code == 130
    assert len(result.stdout.split()) >= 2  # The last word may be held back until it is complete.
    assert expected.startswith(result.stdout)
    assert "error" not in result.stderr


def test_run_stops_at_the_end_of_the_context(tmp_path):
    folder = save_model(tmp_path, tiny_gpt2)
    result = run(folder, *ON_CPU, max_new_tokens=100)
    assert result.stdout == plain_reply(folder, max_new_tokens=13)
    assert "end of the model's context" in result.stderr


@pytest.mark.parametrize(("prompt", "phrase"), [("", "no tokens"), ("w1 " * 17, "at most 16"), ("caf\udce9", "UTF-8")])
def test_a_prompt_that_the_model_cannot_take_is_refused(tmp_path, prompt, phrase):
    assert_refused(run(save_model(tmp_path, tiny_gpt2), *ON_CPU, prompt=prompt), "--prompt", phrase)


@pytest.mark.parametrize("build", [tiny_bert, tiny_whisper])
def test_a_model_that_cannot_generate_from_text_is_refused(tmp_path, build):
    assert_refused(run(save_model(tmp_path, build), *ON_CPU), "cannot generate text")


@pytest.mark.parametrize("build", [tiny_llama, tiny_gpt2, tiny_t5])
def test_a_model_without_a_tokenizer_is_refused(tmp_path, build):
    build().save_pretrained(tmp_path)
    assert_refused(run(tmp_path, *ON_CPU), f'The tokenizer of "{tmp_path}"')


def test_a_models_output_is_shown_and_not_obeyed(tmp_path):
    folder = save_model(tmp_path, words=[word if word in PROMPT.split() else word + HOSTILE_TEXT for word in WORDS])
    expected = plain_reply(folder)
    assert HOSTILE_TEXT in expected
    assert run(folder, *ON_CPU).stdout == expected.replace(HOSTILE_TEXT, HOSTILE_TEXT_SHOWN)


def test_an_errors_text_is_shown_and_not_obeyed(llama_folder):
    assert_refused(run(llama_folder, "--max-memory", HOSTILE_TEXT), HOSTILE_TEXT_SHOWN)


@pytest.mark.parametrize(
    ("options", "keywords"),
    [
        (["--max-memory", "500MB"], {"max_memory": "500MB"}),
        (["--max-memory", "cpu=500MB", "--reserve", "10MB"], {"max_memory": {"cpu": "500MB"}, "reserve": "10MB"}),
        (["--max-memory", "1GB", "--dtype", "bfloat16"], {"max_memory": "1GB", "dtype": torch.bfloat16}),
        (
            ["--max-memory", "1GB", "--device-map", "model=disk", "--device-map", "lm_head=cpu"],
            {"max_memory": "1GB", "device_map": {"model": "disk", "lm_head": "cpu"}},
        ),
    ],
)
def test_plan_prints_the_librarys_plan(llama_folder, options, keywords):
    result = invoke("plan", llama_folder, *options)
    assert (result.exit_code, result.stdout) == (0, f"{outsize.plan(str(llama_folder), **keywords)}\n")


@pytest.mark.parametrize("command", [["plan"], ["run", "--prompt", PROMPT]], ids=["plan", "run"])
@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        (["--max-memory", "1,5GB"], "1,5GB"),
        (["--max-memory", "1KB"], "too small"),
        (["--max-memory", "1GB", "--max-memory", "cpu=2GB"], "DEVICE=SIZE"),
        (["--max-memory", "cpu=1GB", "--max-memory", "cpu=2GB"], "twice"),
        (["--max-memory", "toaster=1GB"], "toaster"),
        (["--device-map", "toaster"], "toaster"),
        (["--dtype", "float17"], "float17"),
        (["--reserve", "plenty"], "plenty"),
    ],
)
def test_a_bad_option_gives_one_message(llama_folder, command, options, phrase):
    assert_refused(invoke(*command, llama_folder, *options), phrase)


def test_a_folder_without_a_model_gives_one_message(tmp_path):
    assert_refused(run(tmp_path), str(tmp_path))


def test_without_transformers_the_extra_is_named(llama_folder):
    program = "import runpy, sys; sys.modules['transformers'] = None; runpy.run_module('outsize', run_name='__main__')"
    result = run_python("-c", program, "run", llama_folder, "--prompt", PROMPT)
    assert result.returncode == 1
    assert "outsize[transformers]" in result.stderr
    assert "Traceback" not in result.stderr
