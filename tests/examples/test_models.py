"""Whole models on the example kernels."""

import importlib
import itertools
import sys

import pytest
import torch
import transformers

from helion_pallas.examples import generate, train_jagged

TINY = {
    "vocab_size": 97,
    "hidden_size": 48,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.3,  # A peaked softmax, so that a wrong key changes the tokens.
}


def make_tiny_model(config=transformers.LlamaConfig, **settings):
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config(**TINY | settings)).eval()


def make_random_prompts(*lengths):
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(97, [n], generator=generator).tolist() for n in lengths]


# With as many sequences as tokens in a step, attention compiles once.
PROMPTS, CHUNK = make_random_prompts(1, 37, 8, 16, 3, 17, 9, 24), 8


def test_greedy_tokens_equal_those_of_transformers():
    model = make_tiny_model(eos_token_id=[5, 11, 40])
    with torch.inference_mode():
        replies = generate.generate_replies(model, PROMPTS, 12, CHUNK)
    assert replies == generate.reference(model, PROMPTS, 12)
    assert min(map(len, replies)) < max(map(len, replies)) == 12
    assert model.config._attn_implementation == "sdpa"


@pytest.mark.slow
@pytest.mark.parametrize("chunk", [3, 32])
def test_a_sliding_window_with_other_chunk_sizes(chunk):
    model = make_tiny_model(transformers.MistralConfig, sliding_window=10)
    assert generate.generate_replies(model, PROMPTS, 6, chunk) == generate.reference(
        model, PROMPTS, 6
    )


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_pretrained_model(capfd):
    generate.main(["--rounds", "1"])
    assert "of 8 prompts equal those of transformers" in capfd.readouterr().out


def test_a_step_schedules_decodes_first_and_then_prompt_chunks():
    requests = [
        generate.Request([1, 2], reply=[3], cached=2, is_done=True),
        generate.Request([4, 5], reply=[6], cached=2),
        generate.Request([7, 8, 9], cached=1),
        generate.Request([10, 11]),
        generate.Request([12]),
    ]
    assert generate.schedule_step(requests, 4) == [[], [6], [8, 9], [10], []]


@pytest.mark.parametrize(
    ("arguments", "name"),
    [(([], 1), "prompts"), (([[1], []], 1), "prompts"), (([[1]], 0), "new_tokens")],
)
def test_invalid_requests_are_reported(arguments, name):
    with pytest.raises(ValueError, match=name):
        generate.generate_replies(make_tiny_model(), *arguments)


def test_a_model_with_other_layers_is_rejected():
    model = make_tiny_model(transformers.Lfm2Config, layer_types=["conv", "full_attention"])
    with pytest.raises(ValueError, match="only 1 of its layers"):
        generate.generate_replies(model, PROMPTS, 12, CHUNK)


def test_a_missing_extra_is_reported(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ModuleNotFoundError, match=r"helion_pallas\[models\]"):
        importlib.reload(generate)


@pytest.mark.slow
def test_the_loss_decreases_and_matches_the_reference():
    def truncate_batch(batch):
        tokens, next_tokens, _ = batch
        return tokens[:64], next_tokens[:64], torch.tensor([0, 5, 5, 41, 64])

    data = [*map(truncate_batch, itertools.islice(train_jagged.generate_batches(4), 30))]
    actual, expected = (
        [*train_jagged.train_model(x, data)]
        for x in (train_jagged.compute_attention, train_jagged.reference)
    )
    assert actual == pytest.approx(expected, abs=1e-4)
    assert max(actual[-5:]) < 0.8 * actual[0]


@pytest.mark.slow
def test_training_script(capfd):
    train_jagged.main(["--steps", "1", "--sequences", "4"])
    assert "The losses differ by at most" in capfd.readouterr().out
