"""The transformers backend against transformers' own SDPA and eager backends."""

import pytest
import torch
import transformers
from transformers import masking_utils

from helion_pallas.examples import generate, transformers_attention, transformers_masks
from helion_pallas.examples.transformers_attention import register_attention
from helion_pallas.examples.transformers_masks import VarlenMask, build_mask
from tests.examples.test_models import TINY, make_tiny_model
from tests.serving import make_normal

TOKEN_IDS = torch.randint(3, 97, [3, 12], generator=torch.Generator().manual_seed(0))
LEFT_PADDING = (torch.arange(12) >= torch.tensor([[0], [7], [3]])).long()
INTERIOR_PADDING = LEFT_PADDING * (torch.arange(12) != 9)
POSITION_IDS = torch.tensor([[*range(5), *range(7)], [*range(12)], [0, *range(9), 0, 1]])
GREEDY = {"do_sample": False, "pad_token_id": 0, "max_new_tokens": 4}


def run_on_backends(model, function, baseline="sdpa"):
    """Return the results of `function()` with our backend and with `baseline`."""
    register_attention()
    results = []
    for name in ("helion_pallas", baseline):
        model.set_attn_implementation(name)
        results.append(function())
    return results


def assert_same_training_step(model, inputs, baseline="sdpa", **baseline_inputs):
    """Compare the logits of the tokens that are not padding, and each parameter's gradient."""

    def compute_logits_and_gradients():
        is_baseline = model.config._attn_implementation == baseline
        logits = model(TOKEN_IDS, **inputs | (baseline_inputs if is_baseline else {})).logits
        if inputs.get("attention_mask", torch.ones(1)).ndim == 2:
            logits = logits[inputs["attention_mask"].bool()]
        return logits, torch.autograd.grad(logits.square().mean(), [*model.parameters()])

    actual, expected = run_on_backends(model, compute_logits_and_gradients, baseline)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def make_training_case(name):
    """Return a model, its inputs, and the backend of transformers to compare with."""
    padded, packed = {"attention_mask": LEFT_PADDING}, {"position_ids": POSITION_IDS}
    is_masked = (make_normal(3, 1, 12, 12, seed=0) < 0) & ~torch.eye(12, dtype=torch.bool)
    inputs = {
        "right padding": {"attention_mask": LEFT_PADDING.flip(1)},
        "interior padding": {"attention_mask": INTERIOR_PADDING},
        "packed": packed,
        "packed without a cache": packed | {"use_cache": False},
        "dense mask": {"attention_mask": is_masked * torch.finfo(torch.float32).min},
    }
    if name == "encoder":
        model = transformers.AutoModelForMaskedLM.from_config(transformers.BertConfig(**TINY))
        return model.eval(), padded, "sdpa"
    if name == "softcap":
        settings = {"sliding_window": 4, "attn_logit_softcapping": 2.0}
        return make_tiny_model(transformers.Gemma2Config, **settings), padded, "eager"
    if name == "sinks":
        settings = {"sliding_window": 4, "num_local_experts": 2, "num_experts_per_tok": 2}
        return make_tiny_model(transformers.GptOssConfig, **settings), padded, "eager"
    return make_tiny_model().train(), inputs.get(name, padded), "sdpa"


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        *("packed", "packed without a cache", "left padding", "right padding", "interior padding"),
        *("dense mask", "encoder", "softcap", "sinks"),
    ],
)
def test_training_matches_transformers(name):
    # SDPA separates packed sequences only without a cache.
    assert_same_training_step(*make_training_case(name), use_cache=False)


def load_pretrained_case():
    register_attention()
    tokenizer = transformers.AutoTokenizer.from_pretrained(generate.MODEL, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        generate.MODEL, dtype=torch.float32, attn_implementation="helion_pallas"
    )
    return model, tokenizer(list(generate.PROMPTS[:2]), padding=True, return_tensors="pt")


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "name",
    ["dynamic", *(pytest.param(x, marks=pytest.mark.slow) for x in ("static", "pretrained"))],
)
@pytest.mark.ci_only
@pytest.mark.ci_only
def test_generation_matches_sdpa(name):
    model, inputs = make_tiny_model(), {"input_ids": TOKEN_IDS, "attention_mask": LEFT_PADDING}
    if name == "pretrained":
        model, inputs = load_pretrained_case()
    options = {"output_logits": True, "return_dict_in_generate": True, **GREEDY}
    options["cache_implementation"] = "static" if name == "static" else None
    actual, expected = run_on_backends(model, lambda: model.generate(**inputs, **options))
    assert not inputs["attention_mask"].all()
    assert torch.equal(actual.sequences, expected.sequences)
    torch.testing.assert_close(actual.logits, expected.logits, atol=2e-4, rtol=1e-4)


def expand_varlen_mask(mask):
    """Return the `[batch, queries, keys]` pairs that `mask` keeps, and the queries that it has."""
    batch_size, _, q_length, kv_length = mask.shape
    q_rows, k_rows = (
        torch.arange(batch_size * n) if indices is None else indices[0] * n + indices[1]
        for indices, n in ((mask.q_indices, q_length), (mask.k_indices, kv_length))
    )
    pairs = torch.zeros(batch_size * q_length, kv_length, dtype=torch.bool)
    left, right = (kv_length if side is None else side for side in mask.window_size)
    for queries, keys in zip(
        q_rows.split(mask.cu_seqlens_q.diff().tolist()),
        k_rows.split(mask.cu_seqlens_k.diff().tolist()),
        strict=True,
    ):
        diagonal = len(keys) - len(queries)
        band = torch.ones(len(queries), len(keys), dtype=torch.bool)
        pairs[queries[:, None], keys % kv_length] = band.tril(diagonal + right).triu(
            diagonal - left
        )
    return pairs, q_rows


MASK_FUNCTIONS = {
    "causal": masking_utils.causal_mask_function,
    "bidirectional": masking_utils.bidirectional_mask_function,
    "window": masking_utils.sliding_window_causal_mask_function(3),
    "bidirectional window": masking_utils.sliding_window_bidirectional_mask_function(2),
}


@pytest.mark.parametrize("name", MASK_FUNCTIONS)
def test_varlen_masks_equal_the_masks_of_sdpa(name):
    function = MASK_FUNCTIONS[name]
    packed_function = masking_utils.and_masks(
        masking_utils.remap_positions_for_packed_sequence(function, POSITION_IDS),
        masking_utils.packed_sequence_mask_function((POSITION_IDS == 0).cumsum(1)),
    )
    cases = [{"q_length": 12, "kv_length": 12, "mask_function": packed_function}]
    for padding in (None, LEFT_PADDING, LEFT_PADDING.flip(1), INTERIOR_PADDING):
        for q_length, kv_length in ((12, 12), (4, 12), (1, 5)):
            sizes = {"q_length": q_length, "kv_length": kv_length}
            offsets = {"q_offset": 12 - q_length, "kv_offset": 12 - kv_length}
            is_token = None if padding is None else padding.bool()
            cases.append({"mask_function": function, "attention_mask": is_token} | sizes | offsets)
    dense_count = 0
    for case in cases:
        expected = masking_utils.sdpa_mask(batch_size=3, **case, allow_is_causal_skip=False)
        mask = build_mask(batch_size=3, **case)
        if isinstance(mask, VarlenMask):
            pairs, q_rows = expand_varlen_mask(mask)
            assert torch.equal(pairs[q_rows], expected.flatten(0, 2)[q_rows])
        else:
            dense_count += 1
            assert torch.equal(mask, expected)
    assert dense_count == (3 if "window" in name else 0)  # Those with interior padding.


def test_an_unknown_mask_function_gives_a_dense_mask():
    function = masking_utils.chunked_causal_mask_function(2, torch.zeros(1, dtype=torch.long))
    mask = build_mask(batch_size=1, q_length=3, kv_length=3, mask_function=function)
    assert mask.int().tolist() == [[[[1, 0, 0], [1, 1, 0], [0, 0, 1]]]]


@pytest.mark.ci_only
def test_the_offsets_of_a_collator_separate_sequences():
    values = torch.tensor([1.0, 3.0, 8.0]).view(1, 1, 3, 1).expand(1, 1, 3, 8)
    mask, offsets = transformers_masks.make_unpadded_mask(values, 1, 3, 3), torch.tensor([0, 2, 3])
    out, _ = transformers_attention.compute_attention(
        {}, None, 0 * values, values, values, mask, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets
    )
    assert out[0, :, 0, 0].tolist() == [2, 2, 8]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"position_bias": torch.ones(1)}, "`position_bias` is not supported"),
        ({"output_attentions": True}, "`output_attentions` is not supported"),
        ({"attention_mask": torch.full([1, 1, 3, 3], -0.5)}, "must hold only 0 and values"),
        ({"attention_mask": torch.zeros(1, 2, 3, 3)}, r"must have shape \[batch, 1, queries"),
        ({"attention_mask": torch.zeros(1, 1, 3, 3), "dropout": 0.1}, "attention dropout of 0.1"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_unsupported_options_are_reported(options, message):
    x = torch.ones(1, 2, 3, 8)
    with pytest.raises(NotImplementedError, match=message):
        transformers_attention.compute_attention({}, None, x, x, x, **options)
